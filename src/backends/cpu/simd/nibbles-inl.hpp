// Turning 4-bit codes into their values. A byte shuffle looks up 16 entries at once, so the
// codebook is kept as one table per byte of the result, and the results are interleaved.
#if defined(ANYBIT_CPU_SIMD_NIBBLES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_SIMD_NIBBLES_INL
#undef ANYBIT_CPU_SIMD_NIBBLES_INL
#else
#define ANYBIT_CPU_SIMD_NIBBLES_INL
#endif

#include <array>
#include <cstring>

#include "anybit/ops/four_bit.hpp"
#include "backends/cpu/simd/intrinsics-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// A shuffle that is the same in every 16-byte block.
HWY_INLINE Bytes shuffle_bytes(Bytes v, const std::array<std::uint8_t, 16>& order) {
  return hn::TableLookupBytes(v, hn::LoadDup128(du8, order.data()));
}

HWY_INLINE Bytes low_nibbles(Bytes v) { return hn::And(v, hn::Set(du8, 0xF)); }

HWY_INLINE Bytes high_nibbles(Bytes v) {
  return low_nibbles(hn::BitCast(du8, hn::ShiftRight<4>(hn::BitCast(du16, v))));
}

/// table[the low nibble of each byte], where every 16-byte block of `table` is the same.
HWY_INLINE Bytes look_up_low_nibbles(Bytes table, Bytes v) {
#if ANYBIT_VNNI
  return look_up_among_64(table, v);  // The two further bits only choose among the blocks.
#else
  return hn::TableLookupBytes(table, low_nibbles(v));
#endif
}

/// 16 values of type T, split into their bytes. Do not declare the results `const`: GCC then
/// keeps them in memory.
template <class T>
class BytePlanes {
 public:
  explicit BytePlanes(const std::array<T, 16>& values) {
    for (std::size_t code = 0; code < 16; ++code) {
      const auto bytes = std::bit_cast<std::array<std::uint8_t, sizeof(T)>>(values[code]);
      for (std::size_t i = 0; i < sizeof(T); ++i) planes_[i][code] = bytes[i];
    }
  }

  HWY_INLINE Bytes look_up_bytes(Bytes codes, std::size_t plane) const {
    return hn::TableLookupBytes(hn::LoadDup128(du8, planes_[plane]), codes);
  }

  /// Bytes `plane` and `plane + 1` of the values. Of each 16-byte block of codes, the first result
  /// has codes 0 to 7 and the second 8 to 15.
  HWY_INLINE std::array<Shorts, 2> look_up_halves(Bytes codes, std::size_t plane) const {
    const Bytes low = look_up_bytes(codes, plane);
    const Bytes high = look_up_bytes(codes, plane + 1);
    return {hn::BitCast(di16, hn::InterleaveLower(du8, low, high)),
            hn::BitCast(di16, hn::InterleaveUpper(du8, low, high))};
  }

  /// Of each 16-byte block of codes, result j has codes 4j to 4j + 3.
  HWY_INLINE std::array<Floats, 4> look_up_floats(Bytes codes) const {
    auto low = look_up_halves(codes, 0);
    auto high = look_up_halves(codes, 2);
    return {hn::BitCast(df, hn::InterleaveLower(di16, low[0], high[0])),
            hn::BitCast(df, hn::InterleaveUpper(di16, low[0], high[0])),
            hn::BitCast(df, hn::InterleaveLower(di16, low[1], high[1])),
            hn::BitCast(df, hn::InterleaveUpper(di16, low[1], high[1]))};
  }

 private:
  alignas(16) std::uint8_t planes_[sizeof(T)][16];
};

/// Reads any range of a tensor that is stored in 4 bits.
class NibbleReader {
 public:
  NibbleReader(const WeightFormat& format, const StoredMatrix& in)
      : planes_(entries_of(format)),
        packed_(in.codes.data<std::uint8_t>()),
        bytes_(in.codes.size()),
        scales_(format, in),
        block_shift_(std::countr_zero(static_cast<std::uint64_t>(format.group))) {}

  template <class T>
  void read(std::int64_t first, std::int64_t count, T* out) const {
    const std::int64_t end = first + count;
    for (std::int64_t piece = first & -kPiece; piece < end; piece += kPiece) {
      if (piece >= first && piece + kPiece <= end) {
        decode(packed_ + piece / 2, piece, end, out + (piece - first));
        continue;
      }
      std::uint8_t codes[kPiece / 2] = {};
      std::copy(packed_ + piece / 2, packed_ + std::min(bytes_, (piece + kPiece) / 2), codes);
      T values[kPiece];
      decode(codes, piece, end, values);
      const std::int64_t from = std::max(first, piece);
      std::copy(values + (from - piece), values + std::min(kPiece, end - piece),
                out + (from - first));
    }
  }

  void prefetch(std::int64_t index) const {
    if (index / 2 >= bytes_ - 1) return;
    prefetch_here(packed_ + index / 2);
    prefetch_here(scales_.address(index >> block_shift_));
  }

 private:
  static constexpr std::int64_t kPiece = 4 * kLanes;

  static std::array<float, 16> entries_of(const WeightFormat& format) {
    std::array<float, 16> entries = format.codebook;
    for (float& entry : entries) entry /= format.unit;
    return entries;
  }

  /// Deals runs of four codes out to the 16-byte blocks, so that `look_up_floats` restores the
  /// order.
  static constexpr std::array<std::int32_t, kLanes> kDeal = [] {
    std::array<std::int32_t, kLanes> lanes{};
    for (int i = 0; i < kLanes; ++i)
      lanes[static_cast<std::size_t>(i)] = i % 4 * int{kLanes / 4} + i / 4;
    return lanes;
  }();

  /// The piece that begins at element `first`. Scales are read only for elements before `end`.
  template <class T>
  HWY_INLINE void decode(const std::uint8_t* codes, std::int64_t first, std::int64_t end,
                         T* out) const {
    // A block has at least 16 elements.
    std::array<float, kPiece / 16> scales{};
    for (std::size_t i = 0; i < scales.size(); ++i) {
      const std::int64_t index = std::min(first + 16 * static_cast<std::int64_t>(i), end - 1);
      scales[i] = i % 2 == 1 && block_shift_ > 4 ? scales[i - 1] : scales_[index >> block_shift_];
    }
    const auto pairs = hn::PromoteTo(
        du16, hn::LoadU(hn::Rebind<std::uint8_t, hn::ScalableTag<std::uint16_t>>(), codes));
    const auto spread = hn::BitCast(du8, hn::Or(hn::ShiftRight<4>(pairs), hn::ShiftLeft<8>(pairs)));
    const Ints dealt = hn::TableLookupLanes(hn::BitCast(di32, low_nibbles(spread)),
                                            hn::SetTableIndices(di32, kDeal.data()));
    auto values = planes_.look_up_floats(hn::BitCast(du8, dealt));
    ANYBIT_UNROLL(4)
    for (std::size_t j = 0; j < 4; ++j) {
      const std::size_t offset = j * kLanes;
      store_floats(hn::Mul(values[j], splat(scales[offset / 16])), out + offset);
    }
  }

  BytePlanes<float> planes_;
  const std::uint8_t* packed_;
  std::int64_t bytes_;
  BlockScales scales_;
  int block_shift_;
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
