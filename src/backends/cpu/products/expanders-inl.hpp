// The families whose weights share their bits: `vectors` and `ternary`. An *expander* turns a brick
// of theirs into a nibble for each weight, and from there on it is a product with `QuadNibbles`.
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

/// One brick's work. `out` gets the words of `QuadNibbles`, and `upcoming` is as in `BrickRun`.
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

template <int kBits>
class VectorExpander {
 public:
  static constexpr VectorCodes kCodes{kBits};
  static constexpr int kBytes = kBits;
  static constexpr int kWords = kCodes.sign_bytes / 4;

  explicit VectorExpander(const std::byte* grid)
      : grid_(reinterpret_cast<const std::uint8_t*>(grid)) {
#if ANYBIT_VNNI
    for (std::int64_t i = 0; i < kEntries; i += kPanel) {
      Bytes even, odd;
      hn::LoadInterleaved2(du8, grid_ + 2 * i, even, odd);
      hn::Store(even, du8, planes_ + i);
      hn::Store(odd, du8, planes_ + kEntries + i);
    }
#endif
  }

  /// Between a field of 2 bits and the sign, it leaves a bit that means nothing.
  HWY_NOINLINE void expand(const Expansion work) const {
    HWY_ALIGN std::uint16_t all[kCodes.count() * kPanel];
    look_up(work, all);
    const auto entries = [&](int vector) HWY_ATTR {
      return std::array{hn::Load(du16, all + vector * kPanel),
                        hn::Load(du16, all + vector * kPanel + kPanel / 2)};
    };
    ANYBIT_UNROLL(8)
    for (int eight = 0; eight < 8; ++eight) {
      work.prefetch(kBytes, eight, 8);
      // The fields of weights 0, 4, 1 and 5 in the nibbles of `low`, and of 2, 6, 3 and 7 in
      // `high`.
      std::array<Halves, 2> low = entries(eight * 8 / kCodes.length);
      std::array<Halves, 2> high = kCodes.length == 4 ? entries(2 * eight + 1) : low;
      ANYBIT_UNROLL(2)
      for (std::size_t i = 0; i < 2; ++i) {
        if constexpr (kCodes.length == 8) {
          high[i] = hn::ShiftRight<2>(low[i]);
        } else {
          const Halves first = low[i];
          low[i] = select_bits(0x0F0F, first, hn::ShiftLeft<4>(high[i]));
          high[i] = select_bits(0x0F0F, hn::ShiftRight<4>(first), high[i]);
        }
        if constexpr (kCodes.sign_bytes == 1) {
          const Bytes set = hn::VecFromMask(du8, has_bit(work, 0, eight));
          const Halves signs = join_byte_rows(set, set)[i];
          low[i] = select_bits(0x7777, low[i], signs);
          high[i] = select_bits(0x7777, high[i], signs);
        }
      }
      ANYBIT_UNROLL(4)
      for (int v = 0; v < kPanelVectors; ++v) {
        const auto pair = static_cast<std::size_t>(v / 2);
        Halves codes = join_halves(low[pair], high[pair], v % 2);
        if constexpr (kCodes.sign_bytes == 8) {
          const Halves signs = hn::BitCast(du16, work.row(eight / 4 * kPanelVectors + v));
          codes = select_bits(0x7777, codes, hn::ShiftLeftSame(signs, 3 - eight % 4));
        }
        work.store(codes, eight, v);
      }
    }
  }

 private:
  static constexpr std::int64_t kEntries = 1 << kCodes.index_bits;

  /// Of the bits in the byte rows from `first` on.
  static HWY_INLINE auto has_bit(const Expansion& work, int first, int bit) {
    return hn::TestBit(work.row(first + bit / 8),
                       hn::Set(du8, static_cast<std::uint8_t>(1 << bit % 8)));
  }
  /// The bits of a vector's indices from `lowest` on.
  static HWY_INLINE Bytes high_bits(const Expansion& work, int vector, int lowest) {
    Bytes high = hn::Zero(du8);
    ANYBIT_UNROLL(4)
    for (int bit = lowest; bit < kCodes.index_bits; ++bit) {
      const int planes = kCodes.sign_bytes + kCodes.count();
      const auto is_set = bit < 8 ? has_bit(work, kCodes.sign_bytes + vector, bit)
                                  : has_bit(work, planes, (bit - 8) * kCodes.count() + vector);
      const Bytes value = hn::Set(du8, static_cast<std::uint8_t>(1 << (bit - lowest)));
      high = hn::IfThenElse(is_set, hn::Add(high, value), high);
    }
    return high;
  }
  static HWY_INLINE void store_halves(Bytes low, Bytes high, std::uint16_t* out) {
    const auto halves = join_byte_rows(low, high);
    hn::Store(halves[0], du16, out);
    hn::Store(halves[1], du16, out + kPanel / 2);
  }

#if ANYBIT_VNNI
  /// A permutation looks up a byte row in a piece of 128 entries. Piece after piece, the indices
  /// that point into it are replaced by their entries, so the grid is loaded once for eight rows.
  HWY_INLINE void look_up(const Expansion& work, std::uint16_t* all) const {
    ANYBIT_UNROLL(2)
    for (int first = 0; first < kCodes.count(); first += 8) {
      Bytes even[8], odd[8], pieces[8];
      ANYBIT_UNROLL(8)
      for (int i = 0; i < 8; ++i) {
        even[i] = odd[i] = work.row(kCodes.sign_bytes + first + i);
        pieces[i] = high_bits(work, first + i, 7);
      }
      HWY_UNROLL(1)
      for (std::int64_t piece = 0; piece < kEntries / 128; ++piece) {
        const Bytes number = hn::Set(du8, static_cast<std::uint8_t>(piece));
        const std::uint8_t* entries = planes_ + 128 * piece;
        std::array tables{hn::Load(du8, entries), hn::Load(du8, entries + 64),
                          hn::Load(du8, entries + kEntries),
                          hn::Load(du8, entries + kEntries + 64)};
        ANYBIT_UNROLL(8)
        for (int i = 0; i < 8; ++i) {
          const auto is_here = hn::Eq(pieces[i], number);
          even[i] = replace_among_128(tables[0], tables[1], even[i], is_here);
          odd[i] = replace_among_128(tables[2], tables[3], odd[i], is_here);
        }
      }
      ANYBIT_UNROLL(8)
      for (int i = 0; i < 8; ++i) store_halves(even[i], odd[i], all + (first + i) * kPanel);
    }
  }

  /// The grid's bytes for even weights, and then those for odd ones.
  HWY_ALIGN std::uint8_t planes_[2 * kEntries];
#else
  /// Loading entries one by one is faster than the gather instruction of most CPUs. The whole brick
  /// is done at once, since a vector cannot be loaded right after its parts were stored.
  HWY_INLINE void look_up(const Expansion& work, std::uint16_t* all) const {
    constexpr std::int64_t kCount = kCodes.count() * kPanel;
    ANYBIT_UNROLL(16)
    for (int i = 0; i < kCount / kPanel; ++i)
      store_halves(work.row(kCodes.sign_bytes + i), high_bits(work, i, 8), all + i * kPanel);
    const std::uint8_t* grid = grid_;
    HWY_UNROLL(16)
    for (std::int64_t i = 0; i < kCount; ++i) {
      std::uint16_t entry = 0;
      std::memcpy(&entry, grid + std::size_t{2} * all[i], sizeof(entry));
      keep_scalar(entry);
      all[i] = entry;
    }
  }
#endif

  const std::uint8_t* grid_;
};

class TernaryExpander {
 public:
  static constexpr int kBytes = TernaryCodes::kBits;
  static constexpr int kWords = 3;

  explicit TernaryExpander(const std::byte* /*grid*/) {}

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
