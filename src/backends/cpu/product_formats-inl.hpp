// The pieces that every matrix product x · Wᵀ is built from.
//
// W is cut into panels of kPanel output columns, and a panel into groups of 64 along the depth. A
// group is a run of 32-bit words, one column per lane, and then one scale per column:
//
//   word 0 of columns 0 ... kPanel-1 | word 1 of the same | ... | the scales, if the format has
//   them
//
// A *format* says what a word holds (one f32, two bf16, four i8, eight 4-bit codes) and decodes it.
// A *route* is the arithmetic. Since a lane is a column, nothing is ever
// summed across lanes, and each output is summed in one order whatever the number of rows.
#if defined(ANYBIT_CPU_PRODUCT_FORMATS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCT_FORMATS_INL
#undef ANYBIT_CPU_PRODUCT_FORMATS_INL
#else
#define ANYBIT_CPU_PRODUCT_FORMATS_INL
#endif

#include <array>

#include "backends/cpu/product_routes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

inline constexpr int kPanelVectors = 4;
inline constexpr std::int64_t kPanel = kPanelVectors * kLanes;

/// Words are only ever moved as vectors or through memcpy, whatever they hold.
using Word = float;

template <class Format>
inline constexpr std::int64_t kGroupWords = (Format::kWords + (Format::kScaled ? 1 : 0)) * kPanel;

/// How many groups are packed together. 4-bit groups are shorter than a cache line, and rows tend
/// to be a power of two apart and to evict each other, so the line would be gone by the next group.
template <class Format>
inline constexpr std::int64_t kPackedTogether = Format::kWords == 8 ? 4 : 1;

/// What formats have unless they say otherwise.
template <class TheRoute, int kWordsPerGroup, bool kHasScales>
struct FormatBase {
  using Route = TheRoute;
  static constexpr int kWords = kWordsPerGroup;
  static constexpr bool kScaled = kHasScales;
  /// A word may be decoded in parts, so that no long chain of dependent steps holds up the others.
  static constexpr int kParts = 1;
  /// Up to this many rows, decoding a group again for each tile is cheaper than expanding it.
  static constexpr int kRowsInPlace = 1;
  /// The decoded weight that stands for 1 · absmax.
  static constexpr float kUnit = 1;
  /// Applied to the words once, when they are packed.
  static HWY_INLINE Floats arrange(Floats words) { return words; }
};

/// Words that already are the route's operands. Several rows share the cost of decoding by
/// expanding each group into this format first.
template <class Route>
struct Decoded : FormatBase<Route, Route::kSteps, false> {
  static HWY_INLINE std::array<typename Route::Operand, 1> decode(Floats words, int /*part*/) {
    return {Route::operand(words)};
  }
};

template <class T>
struct DenseFormat;

template <>
struct DenseFormat<float> : Decoded<FloatRoute> {};

template <>
struct DenseFormat<BFloat16> : FormatBase<FloatRoute, kGroup / 2, false> {
  static HWY_INLINE std::array<Floats, 2> decode(Floats words, int /*part*/) {
    return {hn::BitCast(df, hn::ShiftLeft<16>(bits_of(words))),
            hn::BitCast(df, hn::And(bits_of(words), splat_int(-0x10000)))};
  }
};

template <>
struct DenseFormat<Float16> : FormatBase<FloatRoute, kGroup / 2, false> {
  /// The first elements of all columns, then the second.
  static HWY_INLINE Floats arrange(Floats words) {
    const auto halves = hn::BitCast(du16, words);
    return hn::BitCast(df, hn::ConcatLowerLower(du16, hn::ConcatOdd(du16, halves, halves),
                                                hn::ConcatEven(du16, halves, halves)));
  }
  static HWY_INLINE std::array<Floats, 2> decode(Floats words, int /*part*/) {
    const auto halves = hn::BitCast(du16, words);
    const Narrow<std::uint16_t> half;
    return {from_f16(hn::LowerHalf(half, halves)), from_f16(hn::UpperHalf(half, halves))};
  }
};

template <class Route, bool kHasScales>
struct Int8Format : FormatBase<Route, kGroup / 4, kHasScales> {
  static constexpr float kUnit = 127;
  static HWY_INLINE std::array<Shorts, 2> decode(Floats words, int /*part*/) {
    const Shorts pairs = hn::BitCast(di16, words);
    return {hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)), hn::ShiftRight<8>(pairs)};
  }
};

template <>
struct Int8Format<FloatRoute, true> : FormatBase<FloatRoute, kGroup / 4, true> {
  static constexpr float kUnit = 127;
  static HWY_INLINE std::array<Floats, 4> decode(Floats words, int /*part*/) {
    const Ints bytes = bits_of(words);
    return {hn::ConvertTo(df, hn::ShiftRight<24>(hn::ShiftLeft<24>(bytes))),
            hn::ConvertTo(df, hn::ShiftRight<24>(hn::ShiftLeft<16>(bytes))),
            hn::ConvertTo(df, hn::ShiftRight<24>(hn::ShiftLeft<8>(bytes))),
            hn::ConvertTo(df, hn::ShiftRight<24>(bytes))};
  }
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
