// The expanders of the family `vectors`. With AVX-512's permutations of bytes, they look the grid's
// entries up themselves. Elsewhere that takes a load for each entry, which is quickest in the midst
// of the arithmetic, so they leave it to the format `GridIndices`.
#if defined(ANYBIT_CPU_PRODUCTS_VECTOR_EXPANDERS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_VECTOR_EXPANDERS_INL
#undef ANYBIT_CPU_PRODUCTS_VECTOR_EXPANDERS_INL
#else
#define ANYBIT_CPU_PRODUCTS_VECTOR_EXPANDERS_INL
#endif

#include <cstring>

#include "backends/cpu/products/expanders-inl.hpp"
#include "backends/cpu/products/nibble_formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// Of the bits in the byte rows from `first` on.
HWY_INLINE auto has_bit(const Expansion& work, int first, int bit) {
  return hn::TestBit(work.row(first + bit / 8),
                     hn::Set(du8, static_cast<std::uint8_t>(1 << bit % 8)));
}

/// The bits of a vector's indices from `lowest` on.
template <int kBits>
HWY_INLINE Bytes high_bits(const Expansion& work, int vector, int lowest) {
  constexpr VectorCodes kCodes{kBits};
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

#if ANYBIT_VNNI
template <int kBits>
class VectorExpander {
 public:
  static constexpr VectorCodes kCodes{kBits};
  static constexpr int kBytes = kBits;
  static constexpr int kWords = kCodes.sign_bytes / 4;

  explicit VectorExpander(const std::byte* grid) {
    for (std::int64_t i = 0; i < kEntries; i += kPanel) {
      Bytes even, odd;
      hn::LoadInterleaved2(du8, reinterpret_cast<const std::uint8_t*>(grid) + 2 * i, even, odd);
      hn::Store(even, du8, planes_ + i);
      hn::Store(odd, du8, planes_ + kEntries + i);
    }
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

  /// A permutation looks up a byte row in a piece of 128 entries. Piece after piece, the indices
  /// that point into it are replaced by their entries, so the grid is loaded once for eight rows.
  HWY_INLINE void look_up(const Expansion& work, std::uint16_t* all) const {
    ANYBIT_UNROLL(2)
    for (int first = 0; first < kCodes.count(); first += 8) {
      Bytes even[8], odd[8], pieces[8];
      ANYBIT_UNROLL(8)
      for (int i = 0; i < 8; ++i) {
        even[i] = odd[i] = work.row(kCodes.sign_bytes + first + i);
        pieces[i] = high_bits<kBits>(work, first + i, 7);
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
      for (int i = 0; i < 8; ++i) {
        const auto halves = join_byte_rows(even[i], odd[i]);
        hn::Store(halves[0], du16, all + (first + i) * kPanel);
        hn::Store(halves[1], du16, all + (first + i) * kPanel + kPanel / 2);
      }
    }
  }

  /// The grid's bytes for even weights, and then those for odd ones.
  HWY_ALIGN std::uint8_t planes_[2 * kEntries];
};
#else
/// A column has two words of signs, as `VectorCodes::sign_bit` orders eight bytes of them, and then
/// 16 bits for the index of each vector of kLength weights.
template <Format F, int kLength>
class GridIndices : public FormatBase<typename F::Arithmetic, 2 + 32 / kLength, true> {
  static constexpr int kStepsOfEight = F::Arithmetic::kSteps / 8;

 public:
  static constexpr int kParts = kRoundSteps<typename F::Arithmetic> / kStepsOfEight;

  GridIndices(const QuadNibbles<F>& nibbles, const std::byte* grid, std::int64_t entries)
      : nibbles_(nibbles) {
    const Ints fields = splat_int(kLength == 8 ? 0x33333333 : 0x07070707);
    for (std::int64_t i = 0; i < entries; i += kLanes) {
      const Ints entry = hn::PromoteTo(
          di32,
          hn::LoadU(Narrow<std::uint16_t>(), reinterpret_cast<const std::uint16_t*>(grid) + i));
      const Ints spread = hn::Or(entry, hn::ShiftLeft<16 - 16 / kLength>(entry));
      hn::Store(hn::And(spread, fields), di32, grid_ + i);
    }
  }

  HWY_INLINE auto decode(const Word* words, int round, int part) const {
    // The mask tells the compiler enough to work most addresses out in advance.
    const std::size_t eight =
        static_cast<std::size_t>(round & 7) * kParts + static_cast<std::size_t>(part);
    const auto entries = [&](std::size_t vector) HWY_ATTR __attribute__((always_inline)) {
      return look_up(di32, reinterpret_cast<const std::byte*>(words + (2 + vector / 2) * kPanel) +
                               vector % 2 * 2);
    };
    Ints codes = entries(eight * 8 / kLength);
    if constexpr (kLength == 4) codes = hn::Or(codes, hn::ShiftLeft<4>(entries(2 * eight + 1)));
    const Ints signs = hn::ShiftLeftSame(bits_of(hn::Load(df, words + eight / 4 * kPanel)),
                                         static_cast<int>(3 - eight % 4));
    const Floats word =
        hn::BitCast(df, hn::OrAnd(codes, signs, hn::BitCast(di32, hn::Set(du8, 0x88))));

    std::array<typename F::Arithmetic::Operand, kStepsOfEight> operands{};
    const auto low = nibbles_.decode(word, 0);
    const auto high = nibbles_.decode(word, 1);
    ANYBIT_UNROLL(4)
    for (std::size_t i = 0; i < low.size(); ++i) {
      operands[i] = low[i];
      operands[low.size() + i] = high[i];
    }
    return operands;
  }

 private:
  /// For indices that are a word apart. That is faster than the gather instruction of most CPUs.
  template <class D>
  HWY_INLINE hn::Vec<D> look_up(D d, const std::byte* indices) const {
    constexpr std::size_t kCount = hn::MaxLanes(D());
    if constexpr (kCount > 4) {
      const hn::Half<D> half;
      return hn::Combine(d, look_up(half, indices + kCount / 2 * sizeof(Word)),
                         look_up(half, indices));
    } else {
      hn::Vec<D> four = hn::Zero(d);
      ANYBIT_UNROLL(4)
      for (std::size_t lane = 0; lane < 4; ++lane) {
        std::uint16_t index = 0;
        std::memcpy(&index, indices + lane * sizeof(Word), sizeof(index));
        four = hn::InsertLane(four, lane, grid_[index]);
      }
      return four;
    }
  }

  QuadNibbles<F> nibbles_;
  /// Each entry's fields, where a word of `QuadNibbles` has them.
  HWY_ALIGN std::int32_t grid_[2048];
};

template <int kBits>
struct VectorExpander {
  static constexpr VectorCodes kCodes{kBits};
  static constexpr int kWords = kCodes.sign_bytes / 4;

  static HWY_NOINLINE void expand(const Expansion work) {
    const auto store_word = [&](const auto& low, const auto& high,
                                int word) HWY_ATTR __attribute__((always_inline)) {
      ANYBIT_UNROLL(4)
      for (std::size_t v = 0; v < kPanelVectors; ++v)
        work.store(join_halves(low[v / 2], high[v / 2], v % 2), word, static_cast<std::int64_t>(v));
    };
    ANYBIT_UNROLL(2)
    for (int word = 0; word < 2; ++word) {
      if constexpr (kCodes.sign_bytes == 8) {
        ANYBIT_UNROLL(4)
        for (int v = 0; v < kPanelVectors; ++v)
          work.store(hn::BitCast(du16, work.row(word * kPanelVectors + v)), word, v);
      } else {
        // Four signs, each for a whole vector, go to every nibble.
        const Halves signs = hn::BitCast(du16, work.row(0));
        const Bytes twice =
            hn::BitCast(du8, word == 0 ? select_bits(0x0F0F, signs, hn::ShiftLeft<4>(signs))
                                       : select_bits(0xF0F0, signs, hn::ShiftRight<4>(signs)));
        const auto halves = join_byte_rows(twice, twice);
        store_word(halves, halves, word);
      }
    }
    const auto indices = [&](int vector) HWY_ATTR __attribute__((always_inline)) {
      return join_byte_rows(work.row(kCodes.sign_bytes + vector),
                            high_bits<kBits>(work, vector, 8));
    };
    constexpr int kPairs = kCodes.count() / 2;
    ANYBIT_UNROLL(8)
    for (int word = 0; word < kPairs; ++word) {
      work.prefetch(kBits, word, kPairs);
      store_word(indices(2 * word), indices(2 * word + 1), 2 + word);
    }
  }
};
#endif

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
