// How the kernels of one instruction set reach the backend.
//
// Highway compiles each kernel file once per instruction set. Each such file has one function that
// enters its kernels in a table, and ANYBIT_CPU_FAMILY picks the copy for a given set. The choice
// belongs to the table, not the process, so several sets can be used side by side.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <variant>

#include "anybit/core/parallel.hpp"
#include "anybit/runtime/backend.hpp"

namespace anybit::cpu {

using ops::In;
using ops::Out;

/// One bit of Highway's target mask.
using Target = std::int64_t;

/// Instructions that only some of a target's CPUs have.
struct Extensions {
  /// Four products of bytes, added to 32 bits: VNNI in either width, or Arm's dot product.
  bool dot_products = false;
};

/// Below about this many simple operations, handing work to another thread costs more than it
/// saves.
inline constexpr std::int64_t kGrain = 8192;

/// How many items of `cost` operations each make up a grain.
constexpr std::int64_t grain_for(std::int64_t cost) { return kGrain / (cost + 1) + 1; }

/// Calls `body(head, first row, rows)` for each head of each sequence, on all threads. `starts` is
/// from `ops::sequence_starts`.
inline void for_each_head(const std::vector<std::int64_t>& starts, std::int64_t heads,
                          FunctionRef<void(std::int64_t, std::int64_t, std::int64_t)> body) {
  const std::int64_t sequences = std::ssize(starts) - 1;
  parallel_for(heads * sequences, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t* start = starts.data() + task % sequences;
      body(task / sequences, start[0], start[1] - start[0]);
    }
  });
}

class KernelTable {
 public:
  struct Entry {
    std::function<std::unique_ptr<Kernel>(const KernelRequest&)> prepare;
    /// Null if every valid node is supported.
    bool (*supports)(const ir::Node&, InputTypes) = nullptr;
  };

  explicit KernelTable(Extensions extensions) : extensions_(extensions) {}

  /// A kernel with something to prepare.
  template <class Op>
  Entry& add(std::unique_ptr<Kernel> (*prepare)(const Op&, const KernelRequest&)) {
    return entries_[ops::Op(Op{}).index()] = {[prepare](const KernelRequest& request) {
             return prepare(std::get<Op>(request.node.op), request);
           }};
  }

  /// One that also picks among the extensions.
  template <class Op>
  Entry& add(std::unique_ptr<Kernel> (*prepare)(const Op&, const KernelRequest&, Extensions)) {
    return entries_[ops::Op(Op{}).index()] = {
               [prepare, given = extensions_](const KernelRequest& request) {
                 return prepare(std::get<Op>(request.node.op), request, given);
               }};
  }

  /// A kernel that is just a function.
  template <class Op>
  Entry& add(void (*run)(const Op&, In<Op>, Out<Op>)) {
    return entries_[ops::Op(Op{}).index()] = {[run](const KernelRequest& request) {
             return std::make_unique<FunctionKernel<Op>>(std::get<Op>(request.node.op), run);
           }};
  }

  Entry& operator[](const ops::Op& op) { return entries_[op.index()]; }
  const Entry& operator[](const ops::Op& op) const { return entries_[op.index()]; }

 private:
  template <class Op>
  class FunctionKernel final : public Kernel {
   public:
    FunctionKernel(const Op& op, void (*function)(const Op&, In<Op>, Out<Op>))
        : op_(op), function_(function) {}
    void run(const KernelArgs& args) const override {
      function_(op_, ops::named_inputs<Op>(args.inputs), ops::named_outputs<Op>(args.outputs));
    }

   private:
    Op op_;
    void (*function_)(const Op&, In<Op>, Out<Op>);
  };

  Extensions extensions_;
  std::array<Entry, std::variant_size_v<ops::Op>> entries_;
};

void add_elementwise(KernelTable& table, Target target);
void add_normalization(KernelTable& table, Target target);
void add_products(KernelTable& table, Target target);
void add_experts(KernelTable& table, Target target);
void add_int8_products(KernelTable& table, Target target);
void add_attention(KernelTable& table, Target target);
void add_indexer(KernelTable& table, Target target);
void add_recurrent(KernelTable& table, Target target);
void add_four_bit(KernelTable& table, Target target);
void add_blockwise(KernelTable& table, Target target);
void add_int8(KernelTable& table, Target target);
void add_optimizer(KernelTable& table, Target target);
void add_training(KernelTable& table, Target target);
void add_recurrent_backward(KernelTable& table, Target target);
void add_attention_backward(KernelTable& table, Target target);
void add_lora(KernelTable& table, Target target);
/// Ops that only move data, and are the same on every instruction set.
void add_movement(KernelTable& table);
void add_shortlist(KernelTable& table);
/// It is made of kernels that the table has by then.
void add_rotated_attention(KernelTable& table);

/// A cast from or to an integer dtype.
void cast_integers(const Tensor& x, const Tensor& out);

/// A target, with the extensions that its kernels may use.
struct InstructionSet {
  std::string name;
  Target target;
  Extensions extensions;
};

/// The one of this name; for none, ANYBIT_CPU_TARGET or else the best. Throws InvalidArgument.
InstructionSet find_instruction_set(std::string_view name);
/// Where `target` is in the tables that HWY_EXPORT makes.
std::size_t dispatch_index(Target target);

#define ANYBIT_CPU_FAMILY(add_family)                              \
  HWY_EXPORT(add_family);                                          \
  void add_family(KernelTable& table, Target target) {             \
    HWY_DISPATCH_TABLE(add_family)[dispatch_index(target)](table); \
  }

}  // namespace anybit::cpu
