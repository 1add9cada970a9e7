#include <hwy/targets.h>

#include "anybit/backends/builtin.hpp"
#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "core/text.hpp"

namespace anybit {
namespace cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const InstructionSet& set) : set_(set), kernels_(set.extensions) {
    add_movement(kernels_);
    add_shortlist(kernels_);
    for (const auto add :
         {add_elementwise, add_normalization, add_products, add_experts, add_int8_products,
          add_attention, add_indexer, add_recurrent, add_four_bit, add_blockwise, add_int8,
          add_optimizer, add_training, add_attention_backward, add_recurrent_backward, add_lora}) {
      add(kernels_, set.target);
    }
    add_rotated_attention(kernels_);
  }

  std::string name() const override { return "cpu"; }
  BackendCapabilities capabilities() const override { return {.tensor = true}; }

  std::string runtime() const override {
    const int threads = get_num_threads();
    return concat("cpu (", set_.name, ", ", threads, threads == 1 ? " thread)" : " threads)");
  }

  /// Raise the number with any change to the bits of a kernel, so that what was cached before is
  /// not mixed with what is computed after.
  std::string arithmetic() const override {
    const bool has_fma = set_.target != HWY_EMU128 && (!HWY_ARCH_X86 || set_.target <= HWY_AVX2);
    return has_fma ? "cpu 2" : "cpu 2 without FMA";
  }

  bool supports(const ir::Node& node, InputTypes inputs) const override {
    const KernelTable::Entry& entry = kernels_[node.op];
    return entry.prepare && (entry.supports == nullptr || entry.supports(node, inputs));
  }

  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    return kernels_[request.node.op].prepare(request);
  }

 private:
  InstructionSet set_;
  KernelTable kernels_;
};

}  // namespace
}  // namespace cpu

std::shared_ptr<Backend> make_cpu_backend(std::string_view target) {
  return std::make_shared<cpu::CpuBackend>(cpu::find_instruction_set(target));
}

}  // namespace anybit
