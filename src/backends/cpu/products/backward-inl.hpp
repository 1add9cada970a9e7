// x · W from the very matrix that x · Wᵀ uses, so that training needs no second copy of the
// weights, and no code for any format. A product with the identity decodes W, one *strip* of 64 of
// its columns at a time. The strip is then an ordinary matrix of floats, which is packed and
// multiplied with all rows of x. A long strip is taken in *sections* that fit the second-level
// cache.
#if defined(ANYBIT_CPU_PRODUCTS_BACKWARD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_BACKWARD_INL
#undef ANYBIT_CPU_PRODUCTS_BACKWARD_INL
#else
#define ANYBIT_CPU_PRODUCTS_BACKWARD_INL
#endif

#include <vector>

#include "backends/cpu/products/placed_matrix-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// Decodes a brick of any matrix, as its product with the identity.
class BrickDecoder {
 public:
  explicit BrickDecoder(const PlacedMatrix& matrix) : matrix_(matrix) {
    const Preparer preparer = matrix.preparer();
    identity_.resize(kBrickDepth * preparer.chunk_bytes);
    for (std::size_t i = 0; i < kBrickDepth; ++i) {
      std::array<float, kBrickDepth> row{};
      row[i] = 1;
      preparer.prepare(reinterpret_cast<const std::byte*>(row.data()), DType::f32, kBrickDepth,
                       &identity_[i * preparer.chunk_bytes], 1);
    }
  }

  /// Into weights[kBrickDepth][kPanel].
  void decode(const KernelArgs& args, std::int64_t panel, std::int64_t brick, Word* weights) const {
    const Task task{.panel = panel, .rows = kBrickDepth, .bricks = brick + 1, .first_brick = brick};
    matrix_.multiply(args, task, identity_.data(), weights);
  }

 private:
  const PlacedMatrix& matrix_;
  std::vector<std::byte> identity_;
};

class BackwardProduct {
 public:
  /// x meets `depth` rows of the matrix. With `rounds`, they are rounded for the 16-bit route.
  BackwardProduct(const PlacedMatrix& matrix, std::int64_t depth, bool rounds)
      : decoder_(matrix),
        depth_(depth),
        sections_(std::max<std::int64_t>(1, ceil_div(depth, kMostSection))),
        section_(ceil_div(depth, sections_ * kBrickDepth) * kBrickDepth),
        floats_(float_matrix({.shape = {kBrickDepth, section_},
                              .precision = rounds ? Precision::fast : Precision::exact,
                              .rounds_floats = rounds},
                             DType::f32)) {}

  Preparer preparer() const { return floats_->preparer(); }

  /// One strip of the matrix's rows from `first_row` on, times these slabs of the prepared x.
  /// `store` gets each slab's totals for each panel of the strip, also for those past W's edge.
  void multiply(const KernelArgs& args, std::int64_t first_row, std::int64_t strip,
                std::span<const Task> slabs, FunctionRef<void(const Task&, Word*)> store) const {
    constexpr std::int64_t kPanels = kBrickDepth / kPanel;
    const Tensor weights = Tensor::empty(DType::f32, {kBrickDepth, section_});
    const Tensor sums = Tensor::empty(DType::f32, {std::ssize(slabs), kSlabRows, kBrickDepth});
    HWY_ALIGN Word totals[kSlabRows * kPanel];
    for (std::int64_t section = 0; section < sections_; ++section) {
      const std::int64_t done = section * section_;
      const std::int64_t count = std::min(section_, depth_ - done);
      decode(args, first_row + done, count, strip, weights.data<float>());
      const Tensor none;
      const Tensor packed = floats_->pack({weights, none, none, none, none, none});
      for (std::int64_t i = 0; i < std::ssize(slabs) * kPanels; ++i) {
        Task task = slabs.data()[i / kPanels];
        task.panel = i % kPanels;
        task.bricks = ceil_div(count, kBrickDepth);
        task.first_chunk += done / kBrickDepth * task.rows;
        floats_->multiply(packed, none, task, args.scratch, totals);
        float* own = sums.data<float>() + i * kSlabRows * kPanel;
        const bool is_last = section + 1 == sections_;
        const auto add = [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); };
        if (section > 0) map_range(0, task.rows * kPanel, totals, add, totals, own);
        if (!is_last) std::copy_n(totals, task.rows * kPanel, own);
        task.panel += strip * kPanels;
        if (is_last) store(task, totals);
      }
    }
  }

 private:
  static constexpr std::int64_t kMostSection = 1024;

  /// `count` rows of the strip become columns of out[kBrickDepth][section_].
  void decode(const KernelArgs& args, std::int64_t first, std::int64_t count, std::int64_t strip,
              float* out) const {
    HWY_ALIGN Word brick[kBrickDepth * kPanel];
    for (std::int64_t row = first; row < first + count;) {
      const std::int64_t taken = std::min(kPanel - row % kPanel, first + count - row);
      decoder_.decode(args, row / kPanel, strip, brick);
      for (std::int64_t k = 0; k < kBrickDepth; ++k)
        convert_floats(brick + k * kPanel + row % kPanel, taken,
                       out + k * section_ + (row - first));
      row += taken;
    }
    for (std::int64_t k = 0; k < kBrickDepth; ++k)
      std::fill(out + k * section_ + count, out + (k + 1) * section_, 0.0F);
  }

  BrickDecoder decoder_;
  std::int64_t depth_, sections_, section_;
  std::unique_ptr<Matrix> floats_;
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
