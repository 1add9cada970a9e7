// The two attention ops, over the tiles of attention_tiles-inl.hpp.
#include <numeric>

#include "anybit/core/atomics.hpp"
#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/attention.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/floats/attention_tiles-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

using EachSequence = FunctionRef<void(FunctionRef<void(const Rows&)>)>;

/// Each step's tasks are numbered through all sequences, so it is one fork-join however many there
/// are.
template <class T>
void attend_all(const Operands& in, EachSequence each_sequence) {
  using Count = std::int64_t (Call<T>::*)() const;
  using Task = void (Call<T>::*)(std::int64_t) const;
  const auto total = [&](Count count) {
    std::int64_t sum = 0;
    each_sequence([&](const Rows& rows) { sum += (Call<T>(in, rows).*count)(); });
    return sum;
  };
  const auto share_out = [&](Count count, std::int64_t grain, Task task) {
    parallel_for(total(count), grain, [&](std::int64_t begin, std::int64_t end) {
      std::int64_t first = 0;
      each_sequence([&](const Rows& rows) {
        if (first >= end) return;
        const Call<T> call(in, rows);
        const std::int64_t next = first + (call.*count)();
        for (std::int64_t i = std::max(begin, first); i < std::min(end, next); ++i)
          (call.*task)(i - first);
        first = next;
      });
    });
  };
  share_out(&Call<T>::appends, kPageTokens, &Call<T>::append);
  if (total(&Call<T>::blocks) >= 4 * std::int64_t{get_num_threads()})
    return share_out(&Call<T>::blocks, 1, &Call<T>::attend_block);
  each_sequence([&](const Rows& rows) { Call<T>(in, rows).attend_few(); });
}

class AttentionKernel final : public Kernel {
 public:
  using Op = ops::PagedAttention;

  static std::unique_ptr<Kernel> make(const Op& op, const KernelRequest& request) {
    return std::make_unique<AttentionKernel>(op, ops::named_types<Op>(request.inputs));
  }
  static bool head_fits(const ir::Node& /*node*/, InputTypes inputs) {
    const auto in = ops::named_types<Op>(inputs);
    return Op{}.extents(in.q.shape(), in.key_cache.type()).head_size <= kMaxHeadSize;
  }

  AttentionKernel(const Op& op, const Op::Types& in) : op_(op) {
    const auto size = op.extents(in.q.shape(), in.key_cache.type());
    const std::int64_t stretches =
        ceil_div(ops::KvLayout::capacity(in.key_cache.shape()), kStretch);
    const std::int64_t sets = 1 + std::min(stretches, kWave);
    scratch_floats_ = static_cast<std::size_t>(std::min(size.tokens, kFewTokens) * size.heads *
                                               (1 + sets * (size.head_size + kPartialExtra)));
  }

  std::size_t scratch_bytes() const override { return scratch_floats_ * sizeof(float); }

  void run(const KernelArgs& args) const override {
    const auto in = ops::named_inputs<Op>(args.inputs);
    const std::span scratch(reinterpret_cast<float*>(args.scratch), scratch_floats_);
    Operands operands{
        op_, in.q, in.k, in.v, in.key_cache, in.value_cache, in.sinks, args.outputs[0], scratch};
    if (in.chosen.defined()) operands.chosen = &in.chosen;
    if (in.last_seen.defined()) operands.last_seen = in.last_seen.data<std::int32_t>();
    const auto each_sequence = [&](FunctionRef<void(const Rows&)> visit) {
      Op::for_each_sequence(in, visit);
    };
    const auto call = [&]<class T>(T) { attend_all<T>(operands, each_sequence); };
    if (in.key_cache.dtype() == DType::i8) return call(std::int8_t{});
    visit_floating(in.key_cache.dtype(), call);
  }

 private:
  Op op_;
  std::size_t scratch_floats_ = 0;
};

/// Its scratch memory is a KV cache, in which each sequence begins a page. So a row's bits do not
/// depend on where its sequence is in the batch.
class SelfAttentionKernel final : public Kernel {
 public:
  using Op = ops::SelfAttention;

  static std::unique_ptr<Kernel> make(const Op& op, const KernelRequest& request) {
    return std::make_unique<SelfAttentionKernel>(op,
                                                 ops::named_types<Op>(request.inputs).q.shape());
  }
  static bool head_fits(const ir::Node& node, InputTypes inputs) {
    return ops::named_types<Op>(inputs).q.shape()[1] / std::get<Op>(node.op).heads <= kMaxHeadSize;
  }

  SelfAttentionKernel(const Op& op, const Shape& q)
      : window_(op.window),
        layout_{op.heads, q[1] / op.heads},
        pages_(static_cast<std::size_t>(ops::KvLayout::pages_for(q[0]) + kSlackPages)) {
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  std::size_t scratch_bytes() const override { return 2 * keys_type().bytes(); }

  void run(const KernelArgs& args) const override {
    const auto in = ops::named_inputs<Op>(args.inputs);
    const Tensor keys = Tensor::borrow(static_cast<void*>(args.scratch), keys_type());
    const Tensor values = Tensor::borrow(static_cast<void*>(args.scratch + keys.bytes()),
                                         {DType::f32, layout_.values(std::ssize(pages_))});
    const Tensor no_sinks;
    const Operands operands{{.window = window_},
                            in.q,
                            in.k,
                            in.v,
                            keys,
                            values,
                            no_sinks,
                            args.outputs[0],
                            {},
                            false,
                            in.by_distance.defined() ? &in.by_distance : nullptr};
    // Goes through as many sequences from `first` on as there are pages for, and gives their end.
    const auto go_through = [&](std::int64_t first, FunctionRef<void(const Rows&)> visit) {
      for (std::int64_t page = 0; first < in.sequences.size();) {
        const Rows rows{first, Op::end_of_sequence(in.sequences, first) - first, 0,
                        pages_.data() + page};
        page += ops::KvLayout::pages_for(rows.count);
        if (page > std::ssize(pages_)) break;
        visit(rows);
        first += rows.count;
      }
      return first;
    };
    for (std::int64_t first = 0; first < in.sequences.size();
         first = go_through(first, [](const Rows&) {}))
      attend_all<float>(operands,
                        [&](FunctionRef<void(const Rows&)> visit) { go_through(first, visit); });
  }

 private:
  static constexpr std::int64_t kSlackPages = 32;
  TensorType keys_type() const { return {DType::f32, layout_.keys(std::ssize(pages_))}; }

  std::int64_t window_;
  ops::KvLayout layout_;
  std::vector<std::int32_t> pages_;
};

}  // namespace

void add_attention(KernelTable& table) {
  table.add(AttentionKernel::make).supports = AttentionKernel::head_fits;
  table.add(SelfAttentionKernel::make).supports = SelfAttentionKernel::head_fits;
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_attention)
}
#endif
