// The routes of `fastest`, which multiply bytes, four in a step. Each group of x is rounded to ±127
// with a scale of its own. A group's sum is an exact integer, so these routes all give the same
// bits, and so does `IntegerRoute` where it stands in for them.
#if defined(ANYBIT_CPU_PRODUCTS_BYTE_ROUTES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_BYTE_ROUTES_INL
#undef ANYBIT_CPU_PRODUCTS_BYTE_ROUTES_INL
#else
#define ANYBIT_CPU_PRODUCTS_BYTE_ROUTES_INL
#endif

#include <cmath>
#include <cstring>

#include "backends/cpu/products/formats-inl.hpp"

#if ANYBIT_BYTE_PRODUCTS
HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// For CPUs with `Extensions::dot_products`: one instruction adds four products to 32 bits.
struct ByteRoute {
  using Operand = Ints;
  using Sum = Ints;
  static constexpr int kSteps = kBrickDepth / 4;
  /// Groups are short, so on x86 it pays to leave registers for the totals.
  static constexpr int kTileRows = ANYBIT_NEON ? 6 : 3;

  struct Group {
    /// Takes the weights' bias off again, at no cost in the loop.
    std::uint32_t start;
    float scale;
    /// Of the values, for the weights' offsets.
    float sum;
    /// For ShortSumRoute.
    std::uint32_t rest;
  };
  struct Chunk {
    std::int8_t values[kBrickDepth];
    Group groups[kMostGroups];
  };

  template <class T>
  static HWY_INLINE void prepare(const T* x, const Grouping& grouping, Chunk& chunk) {
    round_groups(x, grouping, chunk, [&](Ints sums, Group& group) HWY_ATTR {
      const std::int32_t sum = hn::GetLane(hn::SumOfLanes(di32, sums));
      group.start = times(-grouping.bias, sum);
      group.sum = static_cast<float>(sum);
    });
  }

  static HWY_INLINE Operand operand(Floats word) { return bits_of(word); }
  static HWY_INLINE Ints quad(const Chunk& x, int i) {
    std::int32_t four = 0;
    std::memcpy(&four, x.values + std::ptrdiff_t{4} * i, sizeof(four));
    return splat_int(four);
  }
  static HWY_INLINE Sum start(const Chunk& x, int group) {
    return hn::BitCast(di32, hn::Set(du32, x.groups[group].start));
  }
  static HWY_INLINE Sum step(Operand w, const Chunk& x, int i, Sum sum) {
    return multiply_add_quads(w, quad(x, i), sum);
  }
  static HWY_INLINE Floats finish(Sum sum, Floats scale, const Chunk& x, int group, Floats total) {
    return IntegerRoute::add_scaled(sum, scale, x.groups[group].scale, total);
  }
  static HWY_INLINE Floats finish(Sum sum, Floats scale, Floats offset, const Chunk& x, int group,
                                  Floats total) {
    const Floats shift = hn::Mul(offset, splat(x.groups[group].sum));
    return hn::MulAdd(hn::MulAdd(hn::ConvertTo(df, sum), scale, shift),
                      splat(x.groups[group].scale), total);
  }

 protected:
  /// It wraps around, since a group with a NaN has any sum.
  static std::uint32_t times(std::int32_t a, std::int32_t b) {
    return static_cast<std::uint32_t>(a) * static_cast<std::uint32_t>(b);
  }

  /// Writes the values and the scales. `complete(sums, group)` gets the values summed lane by lane.
  template <class T, class Complete>
  static HWY_INLINE void round_groups(const T* x, const Grouping& grouping, Chunk& chunk,
                                      const Complete& complete) {
    const std::int64_t depth = grouping.depth();
    Group* group = chunk.groups;
    for (std::int64_t first = 0; first < kBrickDepth; first += depth, ++group) {
      const Rounding rounding = Rounding::of(x + first, depth, Rounding::kByteLimit);
      group->scale = rounding.scale;
      Ints sums = hn::Zero(di32);
      for (std::int64_t i = first; i < first + depth; i += kLanes) {
        const Ints rounded = hn::Sub(rounding.shifted(x + i), bits_of(splat(Rounding::kShift)));
        FullVector().store_bytes(rounded, chunk.values + i);
        sums = hn::Add(sums, rounded);
      }
      complete(sums, *group);
    }
  }
};

/// Words of four 8-bit codes. With kFlip, their top bits are turned over, which makes signed codes
/// unsigned or the reverse.
template <Route R, bool kFlip, bool kScaled = true>
struct ByteCodes : Decoded<R> {
  static constexpr bool kHasScales = kScaled;
  static HWY_INLINE Floats arrange(Floats words) {
    return kFlip ? hn::BitCast(df, hn::Xor(hn::BitCast(du8, words), hn::Set(du8, 128))) : words;
  }
};

#if ANYBIT_NEON
/// A byte route with Arm's i8mm, which multiplies two rows with two columns, eight deep. It has
/// never been timed. While a group is summed, two rows' vectors of sums are these:
///
///   row 0, column 0 │ 0, 1 │ 1, 0 │ 1, 1          0, 2 │ 0, 3 │ 1, 2 │ 1, 3
template <Route R>
struct InPairs : R {
  /// Puts each column's words of two steps side by side.
  static HWY_INLINE void pair_steps(const Word* words, Word* out) {
    for (std::int64_t step = 0; step < R::kSteps; step += 2) {
      for (std::int64_t i = step * kPanel; i < (step + 1) * kPanel; i += kLanes) {
        const Floats first = hn::Load(df, words + i);
        const Floats second = hn::Load(df, words + i + kPanel);
        hn::Store(hn::InterleaveLower(df, first, second), df, out + i);
        hn::Store(hn::InterleaveUpper(df, first, second), df, out + i + kPanel);
      }
    }
  }

  /// From a vector for each row to the form above, and back.
  template <int kRows>
  static HWY_INLINE void swap_halves(Ints (&sums)[kRows][kPanelVectors]) {
    ANYBIT_UNROLL(12)
    for (int i = 0; i < kRows / 2 * kPanelVectors; ++i) {
      Ints& upper = sums[i / kPanelVectors * 2][i % kPanelVectors];
      Ints& lower = sums[i / kPanelVectors * 2 + 1][i % kPanelVectors];
      const Ints left = hn::ConcatLowerLower(di32, lower, upper);
      lower = hn::ConcatUpperUpper(di32, lower, upper);
      upper = left;
    }
  }

  template <int kRows>
  static HWY_INLINE void multiply_round(const Word* words, const typename R::Chunk* x, int round,
                                        Ints (&sums)[kRows][kPanelVectors]) {
    const hn::ScalableTag<std::int8_t> d;
    const hn::Half<decltype(d)> half;
    ANYBIT_UNROLL(2)
    for (std::ptrdiff_t step = round * kRoundSteps<R>; step < (round + 1) * kRoundSteps<R>;
         step += 2) {
      ANYBIT_UNROLL(24)
      for (int i = 0; i < kRows * kPanelVectors; ++i) {
        const int row = i % kRows;
        const int v = i / kRows;
        const auto both = hn::Combine(d, hn::LoadU(half, x[row | 1].values + 4 * step),
                                      hn::LoadU(half, x[row & -2].values + 4 * step));
        const Floats columns = hn::Load(df, words + (step + row % 2) * kPanel + v * kLanes);
        sums[row][v] =
            multiply_add_matrices(hn::BitCast(di32, both), bits_of(columns), sums[row][v]);
      }
    }
  }
};
#endif

#if ANYBIT_SHORT_SUMS
/// For x86 without VNNI, whose instruction adds two products to 16 bits. The two halves of a lane
/// are summed apart, and only a whole group's sum is widened. They may wrap around on the way: with
/// the weights' centre taken off at the start, they end within range.
struct ShortSumRoute : ByteRoute {
  using Sum = Shorts;
  static constexpr int kTileRows = kHas32Registers ? 3 : 2;

  /// Whether half a group's products of centred codes with ±127 stay below 2^15.
  static bool holds(const Grouping& grouping) { return grouping.depth() * grouping.centre <= 512; }

  template <class T>
  static HWY_INLINE void prepare(const T* x, const Grouping& grouping, Chunk& chunk) {
    round_groups(x, grouping, chunk, [&](Ints sums, Group& group) HWY_ATTR {
      // Of every four elements, the last two go to the upper half.
      const auto upper = hn::TestBit(hn::Iota(di32, 0), splat_int(2));
      const std::int32_t both =
          hn::GetLane(hn::SumOfLanes(di32, hn::IfThenElse(upper, hn::ShiftLeft<16>(sums), sums)));
      const std::int32_t low = static_cast<std::int16_t>(both);
      const std::int32_t high = (both >> 16) + (low < 0 ? 1 : 0);
      group.start = times(-grouping.centre, high) << 16 | (times(-grouping.centre, low) & 0xFFFF);
      group.rest = times(grouping.centre, low + high);
      group.sum = static_cast<float>(low + high);
    });
  }

  static HWY_INLINE Sum start(const Chunk& x, int group) {
    return hn::BitCast(di16, ByteRoute::start(x, group));
  }
  static HWY_INLINE Sum step(Operand w, const Chunk& x, int i, Sum sum) {
    sum = hn::Add(sum, multiply_byte_pairs(w, quad(x, i)));
    keep_in_register(sum);  // Or the compiler regroups the sums until it runs out of registers.
    return sum;
  }
  /// Codes without offsets have their centre as their bias.
  static HWY_INLINE Floats finish(Sum sum, Floats scale, const Chunk& x, int group, Floats total) {
    return ByteRoute::finish(widen(sum), scale, x, group, total);
  }
  /// The others have none, so the centre comes back.
  static HWY_INLINE Floats finish(Sum sum, Floats scale, Floats offset, const Chunk& x, int group,
                                  Floats total) {
    const Ints rest = hn::BitCast(di32, hn::Set(du32, x.groups[group].rest));
    return ByteRoute::finish(hn::Add(widen(sum), rest), scale, offset, x, group, total);
  }

 protected:
  static HWY_INLINE Ints widen(Sum sum) {
    return multiply_add_pairs(sum, hn::Set(di16, 1), hn::Zero(di32));
  }
};

/// The same for codes with offsets whose sums are within range as they are. That saves two
/// additions in each group.
struct UncentredRoute : ShortSumRoute {
  static constexpr bool kStartsAtZero = true;

  static bool holds(const Grouping& grouping) {
    return grouping.bias == 0 && grouping.depth() * grouping.centre <= 256;
  }

  static HWY_INLINE Sum start(const Chunk& /*x*/, int /*group*/) { return hn::Zero(di16); }
  using ShortSumRoute::finish;
  static HWY_INLINE Floats finish(Sum sum, Floats scale, Floats offset, const Chunk& x, int group,
                                  Floats total) {
    return ByteRoute::finish(widen(sum), scale, offset, x, group, total);
  }
};

/// For weights below 128 whose groups ShortSumRoute does not hold: it widens after each step.
struct WideningRoute : ByteRoute {
  static constexpr int kTileRows = ShortSumRoute::kTileRows;

  static HWY_INLINE Sum step(Operand w, const Chunk& x, int i, Sum sum) {
    return multiply_add_pairs(multiply_byte_pairs(w, quad(x, i)), hn::Set(di16, 1), sum);
  }
};
#endif

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
