// The families whose weights share their bits: `vectors` and `ternary`. An *expander* turns a brick
// of theirs into whole words, mostly those of `QuadNibbles`. vector_expanders-inl.hpp has the rest.
//
// A column's run is not whole words. Its first few words are packed as in any brick. Each of its
// other bytes becomes a *byte row*, which is one vector with a byte for each of the kPanel columns:
//
//   byte     0   1   2   3   4   5   6   7   8  ...  15  16  17
//   vector   0   0   0   0   1   1   1   1   2  ...   3   0   0       of the panel's four
//   lane     0   1   2   3   0   1   2   3   0  ...   3   4   5
//
// In that order, interleaving twice within blocks of 16 bytes brings each to its column's lane.
#if defined(ANYBIT_CPU_PRODUCTS_EXPANDERS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_EXPANDERS_INL
#undef ANYBIT_CPU_PRODUCTS_EXPANDERS_INL
#else
#define ANYBIT_CPU_PRODUCTS_EXPANDERS_INL
#endif

#include <array>

#include "backends/cpu/products/loop-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// Where a byte row has this column of its panel.
constexpr std::int64_t place_in_byte_row(std::int64_t column) {
  const std::int64_t lane = column % kLanes;
  return lane / 4 * 16 + column / kLanes * 4 + lane % 4;
}

using Halves = hn::Vec<hn::ScalableTag<std::uint16_t>>;

/// One brick's work. `upcoming` is as in `BrickRun`.
struct Expansion {
  const std::uint8_t* HWY_RESTRICT brick;
  const std::uint8_t* upcoming;
  Word* HWY_RESTRICT out;

  HWY_INLINE Bytes row(std::int64_t number) const { return hn::Load(du8, brick + number * kPanel); }
  /// Part `share` of `shares` of the prefetching, for a brick of `rows` rows.
  HWY_INLINE void prefetch(int rows, int share, int shares) const {
    const std::int64_t lines = ceil_div(rows * kPanel, 64);
    ANYBIT_UNROLL(4)
    for (std::int64_t line = share * lines / shares; line < (share + 1) * lines / shares; ++line)
      prefetch_here(upcoming + 64 * line);
  }
  HWY_INLINE void store(Halves codes, std::int64_t word, std::int64_t v) const {
    hn::Store(hn::BitCast(df, codes), df, out + word * kPanel + v * kLanes);
  }
};

/// The bits of `a` that `mask` has, and the others of `b`.
HWY_INLINE Halves select_bits(std::uint16_t mask, Halves a, Halves b) {
  return hn::Xor(b, hn::And(hn::Xor(a, b), hn::Set(du16, mask)));
}

/// From two byte rows, 16 bits for each column: for vectors 0 and 1, and for 2 and 3.
HWY_INLINE std::array<Halves, 2> join_byte_rows(Bytes low, Bytes high) {
  return {hn::BitCast(du16, hn::InterleaveLower(du8, low, high)),
          hn::BitCast(du16, hn::InterleaveUpper(du8, low, high))};
}

/// The same step again gives words, for one of those two vectors.
HWY_INLINE Halves join_halves(Halves low, Halves high, int which) {
  return which == 0 ? hn::InterleaveLower(du16, low, high) : hn::InterleaveUpper(du16, low, high);
}

class TernaryExpander {
 public:
  static constexpr int kBytes = TernaryCodes::kBits;
  static constexpr int kWords = 3;

  static HWY_NOINLINE void expand(const Expansion work) {
    // From two digits as one number to the first in the low nibble, and the second in the high.
    alignas(16) static constexpr std::array<std::uint8_t, 16> kPairs{0x00, 0x10, 0x20, 0x01, 0x11,
                                                                     0x21, 0x02, 0x12, 0x22};
    const Bytes pairs = hn::LoadDup128(du8, kPairs.data());
    const Halves last = hn::BitCast(du16, work.row(kBytes - 1));
    // The last quad's fields, each moved to the high nibble of a byte.
    const auto field = [](Halves moved) HWY_ATTR {
      return hn::And(hn::BitCast(du8, moved), hn::Set(du8, 0x30));
    };
    const auto low = join_byte_rows(field(hn::ShiftLeft<4>(last)), field(hn::ShiftLeft<2>(last)));
    const auto high = join_byte_rows(field(last), field(hn::ShiftRight<2>(last)));
    const Halves low_bytes = hn::Set(du16, 0xFF);
    ANYBIT_UNROLL(4)
    for (int v = 0; v < kPanelVectors; ++v) {
      Halves fifth[kWords];
      ANYBIT_UNROLL(3)
      for (int word = 0; word < kWords; ++word) {
        work.prefetch(kBytes, v * kWords + word, kWords * kPanelVectors);
        Halves even = hn::BitCast(du16, work.row(word * kPanelVectors + v));
        Halves odd = hn::ShiftRight<8>(even);
        // Times 3, a fraction has its next digit in the byte above it; times 9, the next two.
        const auto carry = [&](Halves factor) HWY_ATTR __attribute__((always_inline)) {
          keep_in_register(factor);  // Or a multiplication becomes two other instructions.
          even = hn::Mul(hn::And(even, low_bytes), factor);
          odd = hn::Mul(hn::And(odd, low_bytes), factor);
          return hn::Or(hn::ShiftRight<8>(even), hn::AndNot(low_bytes, odd));
        };
        ANYBIT_UNROLL(2)
        for (int i = 0; i < 2; ++i) {
          const Bytes both = hn::BitCast(du8, carry(hn::Set(du16, 9)));
          work.store(hn::BitCast(du16, hn::TableLookupBytes(pairs, both)), 2 * word + i, v);
        }
        fifth[word] = carry(hn::Set(du16, 3));
      }
      const auto pair = static_cast<std::size_t>(v / 2);
      work.store(hn::Or(fifth[0], hn::ShiftLeft<4>(fifth[1])), 6, v);
      work.store(hn::Or(fifth[2], join_halves(low[pair], high[pair], v % 2)), 7, v);
    }
  }
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
