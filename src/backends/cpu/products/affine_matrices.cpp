// The matrices of the family `affine`: unsigned codes in one or two planes, with scales and
// offsets.
#include <array>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/affine_matrices.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/byte_routes-inl.hpp"
#include "backends/cpu/products/matrix-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// A brick's words are a run of `CodePlanes`. A round is 16 codes: four *quads*, each of which is
/// put together as the four bytes of a word.
template <int kBits, Route R = OffsetRoute>
class AffineFormat : public FormatBase<R, 2 * kBits, true> {
 public:
  static constexpr int kParts = 4;

  static HWY_INLINE auto decode(const Word* words, int round, int quad) {
    Ints bytes = field<kPlanes.low>(words, round, quad, 0);
    if constexpr (kPlanes.high != 0)
      bytes = hn::Or(
          bytes, field<kPlanes.high>(words + kPanel * 2 * kPlanes.low, round, quad, kPlanes.low));
    if constexpr (std::is_same_v<R, OffsetRoute>) {
      return std::array<Shorts, 2>{hn::BitCast(di16, hn::And(bytes, splat_int(0xFF00FF))),
                                   hn::BitCast(di16, hn::ShiftRight<8>(hn::BitCast(du16, bytes)))};
    } else {
      return std::array<Ints, 1>{bytes};
    }
  }

 private:
  static constexpr CodePlanes kPlanes{kBits};
  static_assert(CodePlanes::kRun == kBrickDepth);

  /// A quad's part in a plane of kWidth bits, moved to bit `to` of each byte.
  template <int kWidth>
  static HWY_INLINE Ints field(const Word* plane, int round, int quad, int to) {
    constexpr int kQuadsPerWord = 8 / kWidth;
    const std::ptrdiff_t first = kWidth == 1 ? round >> 1 : round * (kWidth / 2);
    Ints word = bits_of(hn::Load(df, plane + (first + quad / kQuadsPerWord) * kPanel));
    if constexpr (kWidth == 1) word = hn::ShiftRightSame(word, 4 * (round & 1));
    const int from = quad % kQuadsPerWord * kWidth;
    if (from > to) word = hn::ShiftRightSame(word, from - to);
    if (from < to) word = hn::ShiftLeftSame(word, to - from);
    return hn::And(
        word,
        hn::BitCast(di32, hn::Set(du8, static_cast<std::uint8_t>(((1 << kWidth) - 1) << to))));
  }
};

/// An expanded brick's codes, as the weights that they stand for.
HWY_NOINLINE void dequantize_brick(const Word* HWY_RESTRICT codes, const Scales& scales, int centre,
                                   Word* HWY_RESTRICT out) {
  for (std::int64_t k = 0; k < kBrickDepth; k += 4, codes += 2 * kPanel, out += 4 * kPanel) {
    const std::int64_t row = (k >> scales.shift) * kPanel;
    ANYBIT_UNROLL(4)
    for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
      const Floats scale = hn::Load(df, scales.scales + row + lane);
      const Floats offset = scales.offsets != nullptr
                                ? hn::Load(df, scales.offsets + row + lane)
                                : hn::Mul(scale, splat(static_cast<float>(-centre)));
      const auto store = [&](Ints code, std::int64_t i) HWY_ATTR {
        hn::Store(hn::MulAdd(hn::ConvertTo(df, code), scale, offset), df, out + i * kPanel + lane);
      };
      const Ints even = bits_of(hn::Load(df, codes + lane));
      const Ints odd = bits_of(hn::Load(df, codes + kPanel + lane));
      store(hn::And(even, splat_int(0xFF)), 0);
      store(hn::And(odd, splat_int(0xFF)), 1);
      store(hn::ShiftRight<16>(even), 2);
      store(hn::ShiftRight<16>(odd), 3);
    }
  }
}

/// The sums of codes and of offsets would cancel, so `exact` puts each weight together first.
template <int kBits>
class ExactAffine final : public MatrixOf<AffineFormat<kBits>> {
 public:
  using MatrixOf<AffineFormat<kBits>>::MatrixOf;
  Preparer preparer() const override { return preparer_of<FloatRoute>(); }

 protected:
  void multiply_bricks(BrickSource source, const Task& task, const std::byte* prepared,
                       Word* totals) const override {
    HWY_ALIGN Word codes[kBrickWords<Decoded<OffsetRoute>>];
    HWY_ALIGN Word weights[kBrickWords<DenseFormat<float>>];
    BrickRun run{.count = 0};
    std::int64_t first = 0;
    const auto dequantized = [&](std::int64_t brick) HWY_ATTR {
      if (brick >= first + run.count) run = source(first = brick);
      const std::int64_t skipped = (brick - first) * kBrickWords<AffineFormat<kBits>>;
      expand_brick(AffineFormat<kBits>(), run.words + skipped, run.ahead() + skipped, codes);
      dequantize_brick(codes, run.scales.of_brick(brick), 1 << (kBits - 1), weights);
      return BrickRun{weights, nullptr};
    };
    multiply_panel(DenseFormat<float>(), dequantized, task, prepared, totals);
  }
};

template <int kBits, int... kMore>
std::unique_ptr<Matrix> matrix_of_bits(const ops::QuantizedMatmul& op,
                                       [[maybe_unused]] Extensions extensions) {
  if constexpr (sizeof...(kMore) > 0) {
    if (op.format.bits != kBits) return matrix_of_bits<kMore...>(op, extensions);
  }
  if (op.precision == Precision::exact) return std::make_unique<ExactAffine<kBits>>(op);
#if ANYBIT_BYTE_PRODUCTS
  if (op.precision == Precision::fastest && extensions.dot_products) {
    if constexpr (kBits < 8) {
      return make_matrix(op, AffineFormat<kBits, ByteRoute>());
    } else {
      return make_matrix(op, ByteCodes<ByteRoute, kByteOffset == 0>(), 1, kByteOffset - 128);
    }
  }
#endif
#if ANYBIT_SHORT_SUMS
  if constexpr (kBits == 2 || kBits == 4) {
    if (op.precision == Precision::fastest && UncentredRoute::holds(grouping_of(op)))
      return make_matrix(op, AffineFormat<kBits, UncentredRoute>());
  }
  if constexpr (kBits < 8) {
    if (op.precision == Precision::fastest && ShortSumRoute::holds(grouping_of(op)))
      return make_matrix(op, AffineFormat<kBits, ShortSumRoute>());
  }
#endif
  return make_matrix(op, AffineFormat<kBits>());
}

}  // namespace

std::unique_ptr<Matrix> affine_matrix(const ops::QuantizedMatmul& op, Extensions extensions) {
  return matrix_of_bits<1, 2, 3, 4, 5, 6, 8>(op, extensions);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
