// The formats of products whose words hold eight 4-bit codes.
#if defined(ANYBIT_CPU_PRODUCTS_NIBBLE_FORMATS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_NIBBLE_FORMATS_INL
#undef ANYBIT_CPU_PRODUCTS_NIBBLE_FORMATS_INL
#else
#define ANYBIT_CPU_PRODUCTS_NIBBLE_FORMATS_INL
#endif

#include <array>
#include <cmath>

#include "backends/cpu/products/byte_routes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

using Codebook = std::array<float, 16>;

#if ANYBIT_WIDE_LOOKUPS

/// 4-bit codes, looked up as floats: `exact`.
class ExactNibbles : public FormatBase<EvenOddRoute, kBrickDepth / 8, true> {
 public:
  static constexpr int kParts = 2;
  static constexpr int kRowsInPlace = 12;

  explicit ExactNibbles(const Codebook& values) : table_(values) {}

  HWY_INLINE std::array<Floats, 4> decode(Floats words, int part) const {
    if (part == 0) return {at<4>(words), at<12>(words), at<20>(words), at<28>(words)};
    return {at<0>(words), at<8>(words), at<16>(words), at<24>(words)};
  }

 private:
  template <int kShift>
  HWY_INLINE Floats at(Floats words) const {
    return look_up_nibble<kShift>(table_, words);
  }

  alignas(64) std::array<float, 16> table_;
};

/// 4-bit codes, looked up as any 16 bits.
template <Route R>
class ShortNibbles : public FormatBase<R, kBrickDepth / 8, true> {
 public:
  static constexpr int kRowsInPlace = 12;

  explicit ShortNibbles(const std::array<std::int16_t, 16>& values) {
    for (std::size_t i = 0; i < table_.size(); ++i) table_[i] = values[i % 16];
  }

  /// Bytes 0 and 2 of a word in its low half, so that the same nibble of both halves is a pair.
  static HWY_INLINE Floats arrange(Floats words) {
    alignas(16) static constexpr std::array<std::uint8_t, 16> kOrder{0, 2,  1, 3,  4,  6,  5,  7,
                                                                     8, 10, 9, 11, 12, 14, 13, 15};
    return hn::BitCast(df, shuffle_bytes(hn::BitCast(du8, words), kOrder));
  }
  HWY_INLINE std::array<Shorts, 4> decode(Floats words, int /*part*/) const {
    return {look_up_nibble<4>(table_, words), look_up_nibble<0>(table_, words),
            look_up_nibble<12>(table_, words), look_up_nibble<8>(table_, words)};
  }

 private:
  alignas(64) std::array<std::int16_t, 32> table_{};
};

#else

/// 4-bit codes, looked up as floats: `exact`.
class ExactNibbles : public FormatBase<EvenOddRoute, kBrickDepth / 8, true> {
 public:
  static constexpr int kParts = 2;

  explicit ExactNibbles(const Codebook& values) : planes_(values) {}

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

/// 4-bit codes, looked up as any 16 bits.
template <Route R>
class ShortNibbles : public FormatBase<R, kBrickDepth / 8, true> {
 public:
  explicit ShortNibbles(const std::array<std::int16_t, 16>& values) : planes_(values) {}

  /// Bytes 0 and 1 of four columns side by side, then bytes 2 and 3.
  static HWY_INLINE Floats arrange(Floats words) {
    alignas(16) static constexpr std::array<std::uint8_t, 16> kOrder{0, 1, 4, 5, 8,  9,  12, 13,
                                                                     2, 3, 6, 7, 10, 11, 14, 15};
    return hn::BitCast(df, shuffle_bytes(hn::BitCast(du8, words), kOrder));
  }
  HWY_INLINE std::array<Shorts, 4> decode(Floats words, int /*part*/) const {
    Bytes bytes = hn::BitCast(du8, words);
    keep_in_register(bytes);
    auto even = planes_.look_up_halves(high_nibbles(bytes), 0);
    auto odd = planes_.look_up_halves(low_nibbles(bytes), 0);
    return {even[0], odd[0], even[1], odd[1]};
  }

 private:
  BytePlanes<std::int16_t> planes_;
};

#endif

template <class Convert>
std::array<std::int16_t, 16> short_codebook(const Codebook& values, const Convert& convert) {
  std::array<std::int16_t, 16> result{};
  for (std::size_t i = 0; i < 16; ++i) result[i] = static_cast<std::int16_t>(convert(values[i]));
  return result;
}

/// As integers. The values must be within IntegerRoute::kWeightLimit.
struct FastNibbles : ShortNibbles<IntegerRoute> {
  explicit FastNibbles(const Codebook& values)
      : ShortNibbles(short_codebook(values, [](float value) { return std::lrint(value); })) {}
};

/// Words with four codes in the low nibbles of their bytes, and the next four in the high ones.
/// They are looked up as the bytes that F reads. The values must fit those once `added` to.
template <Format F>
class QuadNibbles : public FormatBase<typename F::Arithmetic, kBrickDepth / 8, true> {
 public:
  static constexpr int kParts = 2;

  QuadNibbles(const Codebook& values, int added) {
    for (std::size_t i = 0; i < table_.size(); ++i)
      table_[i] = static_cast<std::uint8_t>(std::lrint(values[i]) + added);
  }

  HWY_INLINE auto decode(Floats words, int part) const {
    const auto codes = hn::BitCast(du16, words);
    const Bytes nibbles = hn::BitCast(du8, part == 0 ? codes : hn::ShiftRight<4>(codes));
    return F::decode(
        hn::BitCast(df, look_up_low_nibbles(hn::LoadDup128(du8, table_.data()), nibbles)), 0);
  }

 private:
  alignas(16) std::array<std::uint8_t, 16> table_{};
};

#if ANYBIT_BYTE_PRODUCTS
/// As bytes: `fastest`.
template <Route R>
struct ByteNibbles : QuadNibbles<Decoded<R>> {
  using QuadNibbles<Decoded<R>>::QuadNibbles;

  /// The first four codes in the low nibbles, and the others in the high ones.
  static HWY_INLINE Floats arrange(Floats words) {
    alignas(16) static constexpr std::array<std::uint8_t, 16> kOrder{0, 2,  1, 3,  4,  6,  5,  7,
                                                                     8, 10, 9, 11, 12, 14, 13, 15};
    // Each half of a word now has codes 1, 0, 5, 4 from its low end, and must get 0, 4, 1, 5.
    const auto v = hn::BitCast(du16, shuffle_bytes(hn::BitCast(du8, words), kOrder));
    const auto only = [](auto bits, std::uint16_t mask)
                          HWY_ATTR { return hn::And(bits, hn::Set(du16, mask)); };
    const auto low = hn::Or(only(hn::ShiftRight<4>(v), 0xF), only(hn::ShiftRight<8>(v), 0xF0));
    const auto high = hn::Or(only(hn::ShiftLeft<8>(v), 0xF00), only(hn::ShiftLeft<4>(v), 0xF000));
    return hn::BitCast(df, hn::Or(low, high));
  }
};
#endif

#if ANYBIT_NEON
/// The integers of `fast`, as their low and high bytes.
class SplitNibbles : public FormatBase<SplitRoute, kBrickDepth / 8, true> {
 public:
  explicit SplitNibbles(const Codebook& values)
      : planes_(short_codebook(values, [](float value) {
          return SplitRoute::split(static_cast<int>(std::lrint(value)));
        })) {}

  HWY_INLINE std::array<Ints, 4> decode(Floats words, int /*part*/) const {
    const Bytes even = high_nibbles(hn::BitCast(du8, words));
    const Bytes odd = low_nibbles(hn::BitCast(du8, words));
    return {at(even, 0), at(even, 1), at(odd, 0), at(odd, 1)};
  }

 private:
  HWY_INLINE Ints at(Bytes codes, std::size_t plane) const {
    return hn::BitCast(di32, planes_.look_up_bytes(codes, plane));
  }

  BytePlanes<std::int16_t> planes_;
};
#endif

#if ANYBIT_VNNI
struct Bf16Nibbles : ShortNibbles<Bf16Route> {
  explicit Bf16Nibbles(const Codebook& values)
      : ShortNibbles(short_codebook(values, [](float value) { return BFloat16(value).bits; })) {}
};
#endif

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
