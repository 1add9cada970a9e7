// The formats of products whose words hold floats or bytes. layout-inl.hpp has the concept.
#if defined(ANYBIT_CPU_PRODUCTS_FORMATS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_FORMATS_INL
#undef ANYBIT_CPU_PRODUCTS_FORMATS_INL
#else
#define ANYBIT_CPU_PRODUCTS_FORMATS_INL
#endif

#include <array>

#include "backends/cpu/products/routes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// What formats have unless they say otherwise.
template <Route R, int kWordsPerBrick, bool kScaled = false>
struct FormatBase {
  using Arithmetic = R;
  static constexpr int kWords = kWordsPerBrick;
  static constexpr bool kHasScales = kScaled;
  static constexpr int kParts = 1;
  /// Only decoding prefetches, so the memory idles while a few rows go through an expanded brick.
  /// That shows with AVX2, whose rows are slow. Codes of 8 bits or more cost little to decode
  /// again.
  static constexpr int kRowsInPlace = kLanes != 8 ? 1 : kWordsPerBrick >= 16 ? 8 : 2;
  static HWY_INLINE Floats arrange(Floats words) { return words; }
};

/// Words that already are the route's operands. Several rows share the cost of decoding by
/// expanding each brick into this format first.
template <Route R>
struct Decoded : FormatBase<R, R::kSteps> {
  static HWY_INLINE std::array<typename R::Operand, 1> decode(Floats words, int /*part*/) {
    return {R::operand(words)};
  }
};

template <class T>
struct DenseFormat;

template <>
struct DenseFormat<float> : Decoded<FloatRoute> {};

template <>
struct DenseFormat<BFloat16> : FormatBase<FloatRoute, kBrickDepth / 2> {
  static HWY_INLINE std::array<Floats, 2> decode(Floats words, int /*part*/) {
    return {hn::BitCast(df, hn::ShiftLeft<16>(bits_of(words))),
            hn::BitCast(df, hn::And(bits_of(words), splat_int(-0x10000)))};
  }
};

template <>
struct DenseFormat<Float16> : FormatBase<FloatRoute, kBrickDepth / 2> {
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

/// An 8-bit float is the upper part of an f16 with one bit of exponent less.
struct Fp8Format : FormatBase<FloatRoute, kBrickDepth / 4, true> {
  /// What `decode` gives for 1.
  static constexpr float kUnit = 0x1p-8F;
  static constexpr int kRowsInPlace = std::min(FormatBase::kRowsInPlace, 2);

  static HWY_INLINE Floats arrange(Floats words) { return DenseFormat<Float16>::arrange(words); }
  static HWY_INLINE std::array<Floats, 4> decode(Floats words, int /*part*/) {
    const Shorts pairs = hn::BitCast(di16, words);
    auto even = of_high_bytes(hn::ShiftLeft<8>(pairs));
    auto odd = of_high_bytes(pairs);
    return {even[0], odd[0], even[1], odd[1]};
  }

 private:
  static HWY_INLINE std::array<Floats, 2> of_high_bytes(Shorts pairs) {
    const Shorts kept = hn::BitCast(di16, hn::Set(du16, 0xBF80));
    return DenseFormat<Float16>::decode(hn::BitCast(df, hn::And(hn::ShiftRight<1>(pairs), kept)),
                                        0);
  }
};

template <Route R, bool kScaled = true>
struct Int8Format : FormatBase<R, kBrickDepth / 4, kScaled> {
  static HWY_INLINE std::array<Shorts, 2> decode(Floats words, int /*part*/) {
    const Shorts pairs = hn::BitCast(di16, words);
    return {hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)), hn::ShiftRight<8>(pairs)};
  }
};

template <>
struct Int8Format<FloatRoute> : FormatBase<FloatRoute, kBrickDepth / 4, true> {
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
