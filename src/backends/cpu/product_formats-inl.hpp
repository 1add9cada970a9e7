// The pieces that every matrix product x · Wᵀ is built from.
//
// W is cut into panels of kPanel output columns, and a panel into groups of 64 along the depth. A
// group is a run of 32-bit words, one column per lane, and then one scale per column:
//
//   word 0 of columns 0 ... kPanel-1 | word 1 of the same | ... | the scales, if the format has
//   them
//
// A *format* says what a word holds (one f32, two bf16, four i8, eight 4-bit codes) and decodes it.
// A *route* is the arithmetic: float, or 16-bit integers. Since a lane is a column, nothing is ever
// summed across lanes, and each output is summed in one order whatever the number of rows.
#if defined(ANYBIT_CPU_PRODUCT_FORMATS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCT_FORMATS_INL
#undef ANYBIT_CPU_PRODUCT_FORMATS_INL
#else
#define ANYBIT_CPU_PRODUCT_FORMATS_INL
#endif

#include <array>
#include <cmath>
#include <cstring>

#include "backends/cpu/intrinsics-inl.hpp"
#include "backends/cpu/nibbles-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

inline constexpr std::int64_t kGroup = 64;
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

/// Float multiply-adds, one element per step.
struct FloatRoute {
  using Operand = Floats;
  using Sum = Floats;
  static constexpr int kSteps = kGroup;
  static constexpr int kTileRows = kHas32Registers ? 6 : 3;

  /// One group of one row of x.
  struct Row {
    float values[kGroup];
  };

  template <class T>
  static HWY_INLINE void prepare(const T* x, Row& row) {
    convert_floats(x, kGroup, row.values);
  }

  static HWY_INLINE Operand operand(Floats word) { return word; }
  static HWY_INLINE Sum zero() { return hn::Zero(df); }
  static HWY_INLINE Sum step(Operand w, const Row& x, int i, Sum sum) {
    return hn::MulAdd(w, splat(x.values[i]), sum);
  }
  static HWY_INLINE Floats finish(Sum sum, Floats scale, const Row& /*x*/, Floats total) {
    return hn::MulAdd(sum, scale, total);
  }
};

/// The same, but of every eight elements the even ones come first: a word's high nibbles, and then
/// its low ones.
struct EvenOddRoute : FloatRoute {
  static HWY_INLINE Sum step(Operand w, const Row& x, int i, Sum sum) {
    return FloatRoute::step(w, x, (i & -8) | (i & 3) << 1 | (i >> 2 & 1), sum);
  }
};

/// 16-bit multiply-adds into 32 bits, two elements per step. A group of x is scaled to ±16383 and
/// weights are within ±2048, so 64 products cannot overflow and a group's sum is exact.
struct IntegerRoute {
  using Operand = Shorts;
  using Sum = Ints;
  static constexpr int kSteps = kGroup / 2;
  static constexpr int kTileRows = kHas32Registers ? 6 : 2;
  static constexpr float kActivationLimit = 16383;
  static constexpr float kWeightLimit = 2048;

  /// Of every four elements, the first step has 0 and 2 and the second 1 and 3: the order in which
  /// bytes and nibbles are cheapest to unpack.
  struct Row {
    std::int16_t values[kGroup];
    float scale;
  };

  template <class T>
  static HWY_INLINE void prepare(const T* x, Row& row) {
    // The floor keeps the inverse finite. An infinity or a NaN makes the scale NaN, and with it
    // every output of this row.
    const float absmax = std::max(absmax_of(x, kGroup), 0x1p-110F);
    row.scale = std::isfinite(absmax) ? absmax * (1 / kActivationLimit) : NAN;
    const Floats inverse = splat(kActivationLimit / absmax);
    alignas(16) static constexpr std::array<std::uint8_t, 16> kOrder{0, 1, 8, 9, 4, 5, 12, 13,
                                                                     0, 0, 0, 0, 0, 0, 0,  0};
    const auto rounded = [&](const T* from) HWY_ATTR {
      // Adding 1.5 · 2^23 rounds to an integer and leaves it in the low half of the lane.
      const Floats shifted = hn::MulAdd(load_floats(from), inverse, splat(0x1.8p23F));
      return hn::BitCast(hn::ScalableTag<std::uint64_t>(),
                         shuffle_bytes(hn::BitCast(du8, shifted), kOrder));
    };
    for (std::int64_t i = 0; i < kGroup; i += 2 * kLanes) {
      const auto both =
          hn::ConcatEven(hn::ScalableTag<std::uint64_t>(), rounded(x + i + kLanes), rounded(x + i));
      hn::StoreU(hn::BitCast(di16, both), di16, row.values + i);
    }
  }

  /// Codes are taken as they are. The caller sets the scale, if they have one.
  static HWY_INLINE void prepare(const std::int8_t* x, Row& row) {
    for (std::int64_t i = 0; i < kGroup; i += 4 * kLanes) {
      const Shorts pairs = hn::BitCast(di16, hn::LoadU(hn::ScalableTag<std::int8_t>(), x + i));
      const Ints even = hn::BitCast(di32, hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)));
      const Ints odd = hn::BitCast(di32, hn::ShiftRight<8>(pairs));
      std::int32_t steps[2 * kLanes];
      hn::StoreInterleaved2(even, odd, di32, steps);
      std::memcpy(row.values + i, steps, sizeof(steps));
    }
    row.scale = 1;
  }

  static HWY_INLINE Operand operand(Floats word) { return hn::BitCast(di16, word); }
  static HWY_INLINE Sum zero() { return hn::Zero(di32); }
  static HWY_INLINE Sum step(Operand w, const Row& x, int i, Sum sum) {
    std::int32_t pair = 0;
    std::memcpy(&pair, x.values + std::ptrdiff_t{2} * i, sizeof(pair));
    return multiply_add_pairs(w, hn::BitCast(di16, splat_int(pair)), sum);
  }
  static HWY_INLINE Floats finish(Sum sum, Floats scale, const Row& x, Floats total) {
    return hn::MulAdd(hn::Mul(hn::ConvertTo(df, sum), scale), splat(x.scale), total);
  }
};

/// The same, for codes on both sides: the totals are integers too, and exact.
struct WholeRoute : IntegerRoute {
  static HWY_INLINE Floats finish(Sum sum, Floats /*scale*/, const Row& /*x*/, Floats total) {
    return hn::BitCast(df, hn::Add(sum, bits_of(total)));
  }
};

/// What formats have unless they say otherwise.
template <class TheRoute, int kWordsPerGroup, bool kHasScales>
struct FormatBase {
  using Route = TheRoute;
  static constexpr int kWords = kWordsPerGroup;
  static constexpr bool kScaled = kHasScales;
  /// A word may be decoded in parts, so that no long chain of dependent steps holds up the others.
  static constexpr int kParts = 1;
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

/// 4-bit codes, looked up as floats: `exact`.
class ExactNibbles : public FormatBase<EvenOddRoute, kGroup / 8, true> {
 public:
  static constexpr int kParts = 2;

  explicit ExactNibbles(Quant4 type) : planes_(codebook(type).values) {}

  /// Byte j of four columns side by side, so that each looked-up float lands in its column's lane.
  static HWY_INLINE Floats arrange(Floats words) {
    alignas(16) static constexpr std::array<std::uint8_t, 16> kOrder{0, 4, 8,  12, 1, 5, 9,  13,
                                                                     2, 6, 10, 14, 3, 7, 11, 15};
    return hn::BitCast(df, shuffle_bytes(hn::BitCast(du8, words), kOrder));
  }
  HWY_INLINE std::array<Floats, 4> decode(Floats words, int part) const {
    const Bytes bytes = hn::BitCast(du8, words);
    return planes_.look_up_floats(part == 0 ? high_nibbles(bytes) : low_nibbles(bytes));
  }

 private:
  BytePlanes<float> planes_;
};

/// 4-bit codes, looked up as 16-bit integers: `fast`.
class FastNibbles : public FormatBase<IntegerRoute, kGroup / 8, true> {
 public:
  static constexpr float kUnit = IntegerRoute::kWeightLimit;

  explicit FastNibbles(Quant4 type) : planes_(rounded(codebook(type).values)) {}

  /// Bytes 0 and 1 of four columns side by side, then bytes 2 and 3.
  static HWY_INLINE Floats arrange(Floats words) {
    alignas(16) static constexpr std::array<std::uint8_t, 16> kOrder{0, 1, 4, 5, 8,  9,  12, 13,
                                                                     2, 3, 6, 7, 10, 11, 14, 15};
    return hn::BitCast(df, shuffle_bytes(hn::BitCast(du8, words), kOrder));
  }
  HWY_INLINE std::array<Shorts, 4> decode(Floats words, int /*part*/) const {
    auto even = planes_.look_up_halves(high_nibbles(hn::BitCast(du8, words)), 0);
    auto odd = planes_.look_up_halves(low_nibbles(hn::BitCast(du8, words)), 0);
    return {even[0], odd[0], even[1], odd[1]};
  }

 private:
  static std::array<std::int16_t, 16> rounded(const std::array<float, 16>& values) {
    std::array<std::int16_t, 16> result{};
    for (std::size_t i = 0; i < 16; ++i) {
      result[i] = static_cast<std::int16_t>(std::lrint(values[i] * kUnit));
    }
    return result;
  }

  BytePlanes<std::int16_t> planes_;
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
