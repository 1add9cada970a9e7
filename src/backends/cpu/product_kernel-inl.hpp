// The kernel of an op that is a product of floating-point x with weights: a format, and a way to
// pack one group of the weights. Constant weights are packed once, in their own format; others
// group by group as they are used, which gives the same bits and needs no second copy.
#if defined(ANYBIT_CPU_PRODUCT_KERNEL_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCT_KERNEL_INL
#undef ANYBIT_CPU_PRODUCT_KERNEL_INL
#else
#define ANYBIT_CPU_PRODUCT_KERNEL_INL
#endif

#include <optional>
#include <utility>

#include "backends/cpu/product-inl.hpp"
#include "backends/cpu/product_packing-inl.hpp"
#include "core/wired.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

using Tensors = std::span<const Tensor>;

/// Where an op has its operands. x is input 0.
struct Layout {
  std::int64_t width;  ///< Columns of the output.
  std::optional<std::size_t> bias;
  std::size_t first_weight;
  std::size_t weights;
  /// False where packing widens the weights, which would cost memory. Otherwise the first weight
  /// input is a matrix of the format's words, with a row for each column of the output.
  bool pack_in_advance = true;
};

/// `make_packer(weight inputs)` gives a function `(panel, group, out)`. It packs kPackedTogether
/// groups from there on, or as many as are left.
template <class Format, class MakePacker>
class ProductKernel final : public Kernel {
 public:
  ProductKernel(const KernelRequest& request, const Format& format, const Layout& layout,
                MakePacker make_packer)
      : format_(format),
        layout_(layout),
        make_packer_(std::move(make_packer)),
        depth_(request.type(0).shape.columns()),
        groups_(ceil_div(depth_, kGroup)),
        scratch_bytes_(product_scratch_bytes<typename Format::Route>(request.type(0).shape)) {
    bool constant = layout.pack_in_advance;
    for (std::size_t i = layout.first_weight; i < layout.first_weight + layout.weights; ++i) {
      constant = constant && (!request.inputs[i] || request.constant(i) != nullptr);
    }
    if (constant) pack_all(request.constants);
  }

  std::size_t scratch_bytes() const override { return scratch_bytes_; }

  bool absorbed(std::size_t input) const override {
    return packed_.defined() && input >= layout_.first_weight &&
           input < layout_.first_weight + layout_.weights;
  }

  void run(const KernelArgs& args) const override {
    // With a one-dimensional x, a graph's input of fewer rows can be the weights.
    if (args.inputs[0].shape().columns() != depth_ ||
        args.outputs[0].shape().columns() != layout_.width)
      throw Unsupported("graph: the weights of a product must have the shape that was planned");
    const auto multiply_by = [&](GroupSource source) {
      multiply_floats(format_, source, args.inputs[0],
                      layout_.bias ? args.inputs[*layout_.bias] : Tensor(), args.outputs[0],
                      args.scratch);
    };
    if (packed_.defined()) {
      const Word* words = packed_.data<Word>();
      // The groups that have enough behind them to prefetch.
      const std::int64_t followed = (packed_.size() - kPrefetchWords) / kGroupWords<Format>;
      return multiply_by([&](std::int64_t panel, std::int64_t group, Word* /*buffer*/) {
        const std::int64_t index = panel * groups_ + group;
        const Word* first = words + index * kGroupWords<Format>;
        return index < followed ? Group{first, first + kPrefetchWords, followed - index}
                                : Group{first, nullptr, groups_};
      });
    }
    const auto pack = make_packer_(args.inputs.subspan(layout_.first_weight));
    const StoredRows rows(args.inputs[layout_.first_weight], layout_.width);
    multiply_by([&](std::int64_t panel, std::int64_t group, Word* buffer) HWY_ATTR {
      if (group % kRun == 0) pack(panel, group, buffer);
      return Group{buffer + group % kRun * kGroupWords<Format>,
                   layout_.pack_in_advance ? rows.upcoming<Format>(panel, group) : nullptr,
                   kRun - group % kRun};
    });
  }

 private:
  static constexpr std::int64_t kRun = kPackedTogether<Format>;
  /// How far ahead of the arithmetic packed weights are fetched.
  static constexpr std::int64_t kPrefetchWords = 512;

  void pack_all(Tensors inputs) {
    const auto pack = make_packer_(inputs.subspan(layout_.first_weight));
    const std::int64_t panels = ceil_div(layout_.width, kPanel);
    const Tensor packed = Tensor::empty(DType::f32, {panels, groups_, kGroupWords<Format>});
    parallel_for(panels, grain_for(groups_ * kGroupWords<Format>),
                 [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
                   for (std::int64_t i = begin * groups_; i < end * groups_; ++i) {
                     if (i % groups_ % kRun == 0)
                       pack(i / groups_, i % groups_,
                            packed.data<Word>() + i * kGroupWords<Format>);
                   }
                 });
    packed_ = as_weights(packed);
  }

  Format format_;
  Layout layout_;
  MakePacker make_packer_;
  std::int64_t depth_;
  std::int64_t groups_;
  std::size_t scratch_bytes_;
  Tensor packed_;
};

template <class Format, class MakePacker>
std::unique_ptr<Kernel> product(const KernelRequest& request, const Format& format,
                                const Layout& layout, MakePacker make_packer) {
  return std::make_unique<ProductKernel<Format, MakePacker>>(request, format, layout,
                                                             std::move(make_packer));
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
