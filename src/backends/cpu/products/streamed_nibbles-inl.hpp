// One row of x times 4-bit weights that are not packed, as when bitsandbytes generates. Packing
// them would take longer than the arithmetic, and memory would be idle meanwhile. But a brick's sum
// of integers is the same in any order. So this reads the weights as the one stream that they are
// stored as, and transposes only the sums.
#if defined(ANYBIT_CPU_PRODUCTS_STREAMED_NIBBLES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_STREAMED_NIBBLES_INL
#undef ANYBIT_CPU_PRODUCTS_STREAMED_NIBBLES_INL
#else
#define ANYBIT_CPU_PRODUCTS_STREAMED_NIBBLES_INL
#endif

#include "backends/cpu/products/matrix-inl.hpp"
#include "backends/cpu/products/nibble_formats-inl.hpp"

#if ANYBIT_WIDE_LOOKUPS
HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

class StreamedNibbles final : public MatrixOf<FastNibbles> {
 public:
  static bool applies(const ops::QuantizedMatmul& op) {
    return op.format.group == kBrickDepth && op.depth() % kLineDepth == 0 &&
           op.depth() <= kMostDepth;
  }

  StreamedNibbles(const ops::QuantizedMatmul& op, const FastNibbles& nibbles, float unit)
      : MatrixOf(op, nibbles, unit),
        depth_(op.depth()),
        factor_(1 / unit),
        nested_(op.format.scale_storage == ScaleStorage::nested) {}

  void multiply(const StoredMatrix& stored, const Task& task, const std::byte* prepared,
                Word* totals) const override {
    const std::int64_t bricks = depth_ / kBrickDepth;
    if (task.rows != 1 || task.bricks - task.first_brick != bricks ||
        (task.panel + 1) * kPanel > width() || (!nested_ && stored.scales.dtype() != DType::f32))
      return Matrix::multiply(stored, task, prepared, totals);

    const auto* chunks = reinterpret_cast<const IntegerRoute::Chunk*>(prepared) + task.first_chunk;
    HWY_ALIGN std::int16_t x[kMostDepth];
    deal_out(chunks, x);
    // With room for what the last transposition reads past the end.
    HWY_ALIGN float sums[kLanes * (kMostDepth / kBrickDepth + 1)];
    hn::Store(hn::Zero(df), df, sums + kLanes * bricks);
    for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
      scaled_sums(stored, (task.panel * kPanel + lane) * bricks, x, sums);
      Floats total = hn::Zero(df);
      for (std::int64_t brick = 0; brick < bricks; brick += 4) {
        transpose_words<4>(reinterpret_cast<const std::uint8_t*>(sums + brick),
                           bricks * std::int64_t{sizeof(float)}, [&](int i, Floats sum) HWY_ATTR {
                             if (brick + i < bricks)
                               total = hn::MulAdd(sum, splat(chunks[brick + i].scales[0]), total);
                           });
      }
      hn::Store(total, df, totals + lane);
    }
  }

 private:
  /// The weights in a vector of codes.
  static constexpr std::int64_t kLineDepth = 8 * kLanes;
  static constexpr std::int64_t kMostDepth = 32768;
  static constexpr std::uintptr_t kAhead = 4096;

  /// For each line, the four vectors that meet what `FastNibbles` decodes from it.
  void deal_out(const IntegerRoute::Chunk* chunks, std::int16_t* x) const {
    const hn::Half<decltype(di16)> half;
    for (std::int64_t brick = 0; brick < depth_ / kBrickDepth; ++brick) {
      // NOLINTNEXTLINE(readability-isolate-declaration)
      hn::Vec<decltype(half)> first, second, third, fourth;
      hn::LoadInterleaved4(half, chunks[brick].values, first, third, second, fourth);
      std::int16_t* to = x + brick / 2 * kLineDepth + brick % 2 * kLanes;
      hn::Store(first, half, to);
      hn::Store(second, half, to + 2 * kLanes);
      hn::Store(third, half, to + 4 * kLanes);
      hn::Store(fourth, half, to + 6 * kLanes);
    }
  }

  HWY_INLINE Floats scales_from(const StoredMatrix& in, std::int64_t group) const {
    if (!nested_) return hn::LoadU(df, reinterpret_cast<const float*>(in.scales.raw()) + group);
    const auto floats = [](const Tensor& t) { return reinterpret_cast<const float*>(t.raw()); };
    const Ints codes = load_widened(reinterpret_cast<const std::uint8_t*>(in.scales.raw()) + group);
    return hn::Add(hn::Mul(hn::GatherIndex(df, floats(in.nested_code), codes),
                           splat(floats(in.nested_scales)[group / kNestedBlock])),
                   splat(*floats(in.nested_offset)));
  }

  /// The sum of each group in kLanes rows of the weights, times its scale, from group `first` on.
  HWY_NOINLINE void scaled_sums(const StoredMatrix& in, std::int64_t first, const std::int16_t* x,
                                float* HWY_RESTRICT out) const {
    const auto* codes =
        reinterpret_cast<const std::uint8_t*>(in.codes.raw()) + first * kBrickDepth / 2;
    const FastNibbles nibbles = format();
    const std::int64_t depth = depth_;
    std::int64_t k = 0;
    for (std::int64_t group = 0; group < kLanes * depth / kBrickDepth; group += kLanes) {
      Ints sums[8];
      ANYBIT_UNROLL(8)
      for (Ints& sum : sums) {
        prefetch_after(codes, kAhead);
        const auto weights = nibbles.decode(hn::BitCast(df, hn::LoadU(du8, codes)), 0);
        sum = hn::Zero(di32);
        ANYBIT_UNROLL(4)
        for (std::size_t i = 0; i < 4; ++i)
          sum = multiply_add_pairs(weights[i], hn::Load(di16, x + k + i * 2 * kLanes), sum);
        codes += kLineDepth / 2;
        k = k + kLineDepth == depth ? 0 : k + kLineDepth;
      }
      // Adds neighbours, until a group's eight lanes are one.
      ANYBIT_UNROLL(7)
      for (int i = 0; i < 7; ++i) {
        const Ints low = sums[2 * i % 8];
        const Ints high = sums[(2 * i + 1) % 8];
        sums[i] = hn::Add(hn::ConcatEven(di32, high, low), hn::ConcatOdd(di32, high, low));
      }
      const Floats scales = hn::Mul(scales_from(in, first + group), splat(factor_));
      hn::Store(hn::Mul(hn::ConvertTo(df, sums[6]), scales), df, out + group);
    }
  }

  std::int64_t depth_;
  float factor_;
  bool nested_;
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
