// A LoRA branch and its gradients. One side of each product is only the rank, so it would not fill
// a brick. The result has the bits of two calls of `quantized_matmul` and one of `add`.
#include <optional>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/lora.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/thin-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

class LoraKernel final : public Kernel {
 public:
  static std::unique_ptr<Kernel> make(const ops::AddLora& op, const KernelRequest& request) {
    return std::make_unique<LoraKernel>(op, request);
  }

  LoraKernel(const ops::AddLora& op, const KernelRequest& request) : op_(op) {
    const Tensor* a = request.constant(kAt.a);
    const Tensor* b = request.constant(kAt.b);
    const Shape& all = request.type(kAt.a).shape;
    rank_ = all[all.rank() - 2];
    most_rows_ = request.type(kAt.y).shape.rows();
    for (std::int64_t j = 0; a != nullptr && b != nullptr && j < (op.single ? 1 : all[0]); ++j)
      constants_.push_back(turned(*a, *b, j));
  }

  std::size_t scratch_bytes() const override {
    return static_cast<std::size_t>(most_rows_ * rank_) * sizeof(float);
  }
  bool absorbed(std::size_t input) const override {
    return !constants_.empty() && (input == kAt.a || input == kAt.b);
  }

  /// Neighbouring rows with the same adapter go together.
  void run(const KernelArgs& args) const override {
    const auto in = ops::named_inputs<ops::AddLora>(args.inputs);
    const auto adapter_of = [&](std::int64_t row) {
      return op_.single ? 0 : ops::index_at(in.adapters, row) - 1;
    };
    const std::int64_t rows = in.y.shape().rows();
    for (std::int64_t first = 0, end = 0; first < rows; first = end) {
      const std::int64_t j = adapter_of(first);
      while (end < rows && adapter_of(end) == j) ++end;
      const auto own = [&](const Tensor& x) { return View::of(x).some_rows(first, end - first); };
      if (j < 0) {
        own(in.y).copy_to(own(args.outputs.front()));
        continue;
      }
      const auto [down, up] =
          constants_.empty() ? turned(in.a, in.b, j) : constants_[static_cast<std::size_t>(j)];
      const View narrow{reinterpret_cast<float*>(args.scratch), end - first, rank_, rank_};
      ThinProduct{own(in.x), down, narrow}.run_on_all_threads();
      ThinProduct{narrow, up, own(args.outputs.front()), own(in.y)}.run_on_all_threads();
    }
  }

 private:
  static constexpr auto kAt = ops::AddLora::at;

  /// The transposed matrices of adapter j.
  std::array<Padded, 2> turned(const Tensor& a, const Tensor& b, std::int64_t j) const {
    const auto one = [&](const Tensor& all) {
      return Padded(View::of(op_.single ? all : all.slice(j, 1)).transposed());
    };
    return {one(a), one(b)};
  }

  ops::AddLora op_;
  std::int64_t rank_, most_rows_;
  std::vector<std::array<Padded, 2>> constants_;
};

/// A `ThinProduct` with any matrix on the right.
void multiply(const View& left, const View& right, const View& out, const View& base = {}) {
  const bool suits = right.column_stride == 1 && right.columns % kLanes == 0;
  const auto copy = suits ? std::nullopt : std::optional(Padded(right));
  ThinProduct{left, copy ? *copy : right, out, base}.run_on_all_threads();
}

void add_lora_backward(const ops::AddLoraBackward& /*op*/, In<ops::AddLoraBackward> in,
                       Out<ops::AddLoraBackward> out) {
  const auto [grad, x, a, b] =
      std::array{View::of(in.grad), View::of(in.x), View::of(in.a), View::of(in.b)};
  const Padded narrow(x.rows, a.rows), for_narrow(x.rows, a.rows), for_turned_b(a.rows, b.rows);
  multiply(grad, b, for_narrow);
  multiply(x, a.transposed(), narrow);
  multiply(for_narrow.transposed(), x, View::of(out.for_a));
  multiply(narrow.transposed(), grad, for_turned_b);
  for_turned_b.transposed().copy_to(View::of(out.for_b));
  multiply(for_narrow, a, View::of(out.for_x), View::of(in.so_far));
}

}  // namespace

void add_lora(KernelTable& table) {
  table.add(LoraKernel::make);
  table.add(add_lora_backward);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_lora)
}
#endif
