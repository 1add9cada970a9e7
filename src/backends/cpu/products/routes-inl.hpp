// The routes in floats and in 16 bits. layout-inl.hpp has the concept.
#if defined(ANYBIT_CPU_PRODUCTS_ROUTES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_ROUTES_INL
#undef ANYBIT_CPU_PRODUCTS_ROUTES_INL
#else
#define ANYBIT_CPU_PRODUCTS_ROUTES_INL
#endif

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/products/layout-inl.hpp"
#include "backends/cpu/simd/intrinsics-inl.hpp"
#include "backends/cpu/simd/nibbles-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// Float multiply-adds, one element per step.
struct FloatRoute {
  using Operand = Floats;
  using Sum = Floats;
  static constexpr int kSteps = kBrickDepth;
  static constexpr int kTileRows = kHas32Registers ? 6 : 3;

  struct Chunk {
    float values[kBrickDepth];
  };

  template <class T>
  static HWY_INLINE void prepare(const T* x, const Grouping& /*grouping*/, Chunk& chunk) {
    convert_floats(x, kBrickDepth, chunk.values);
  }

  static HWY_INLINE Operand operand(Floats word) { return word; }
  static HWY_INLINE Sum start(const Chunk& /*x*/, int /*group*/) { return hn::Zero(df); }
  static HWY_INLINE Sum step(Operand w, const Chunk& x, int i, Sum sum) {
    return accumulate(w, splat(x.values[i]), sum);
  }
  static HWY_INLINE Floats finish(Sum sum, Floats scale, const Chunk& /*x*/, int /*group*/,
                                  Floats total) {
    return hn::MulAdd(sum, scale, total);
  }
};

/// The same, but of every eight elements the even ones come first: a word's high nibbles, and then
/// its low ones.
struct EvenOddRoute : FloatRoute {
  static HWY_INLINE Sum step(Operand w, const Chunk& x, int i, Sum sum) {
    constexpr std::array kShift{0, 1, 2, 3, -3, -2, -1, 0};
    return FloatRoute::step(w, x, i + kShift[static_cast<std::size_t>(i) % 8], sum);
  }
};

/// Rounds a run of x to whole numbers. Its largest magnitude becomes `limit`.
struct Rounding {
  /// Adding this rounds to a whole number, which is then the low part of the bits.
  static constexpr float kShift = 0x1.8p23F;
  static constexpr float kByteLimit = 127;

  /// `count` is a multiple of 16.
  template <class T>
  static HWY_INLINE Rounding of(const T* x, std::int64_t count, float limit) {
    Ints largest = bits_of(splat(0x1p-110F));  // Keeps the inverse finite.
    for (std::int64_t i = 0; i < count; i += kLanes)
      largest = hn::Max(largest, magnitude_bits(load_floats(x + i)));
    const float absmax = largest_magnitude(largest);
    // An infinity or a NaN makes the scale NaN, and with it every output of this row.
    return {std::isfinite(absmax) ? absmax * (1 / limit) : NAN, limit / absmax};
  }

  /// The whole numbers, with the bits of kShift added.
  template <class T>
  HWY_INLINE Ints shifted(const T* x) const {
    return bits_of(hn::MulAdd(load_floats(x), splat(inverse), splat(kShift)));
  }

  float scale;
  float inverse;
};

/// 16-bit multiply-adds into 32 bits, two elements per step. A chunk is scaled to ±16383 and
/// weights are within ±2048, so 64 products cannot overflow and a brick's sum is exact. If x is
/// `in_bytes`, it has the numbers of the byte routes, and gives their bits.
struct IntegerRoute {
  using Operand = Shorts;
  using Sum = PairSums;
  static constexpr int kSteps = kBrickDepth / 2;
  static constexpr int kTileRows = (kHas32Registers ? 6 : 2) / Sum::kRegisters;
  static constexpr float kActivationLimit = 16383;
  static constexpr float kWeightLimit = 2048;

  /// Of every four elements, the first step has 0 and 2 and the second 1 and 3: the order in which
  /// bytes and nibbles are cheapest to unpack.
  struct Chunk {
    std::int16_t values[kBrickDepth];
    /// Of each group.
    float scales[kMostGroups];
  };

  template <class T>
  static HWY_INLINE void prepare(const T* x, const Grouping& grouping, Chunk& chunk) {
    if (!grouping.in_bytes) {
      const Rounding whole = Rounding::of(x, kBrickDepth, kActivationLimit);
      std::ranges::fill(chunk.scales, whole.scale);
      return store_in_pairs(chunk, [&](std::int64_t i) HWY_ATTR { return whole.shifted(x + i); });
    }
    Rounding groups[kMostGroups];
    for (int i = 0; i < 1 << grouping.cuts; ++i) {
      groups[i] = Rounding::of(x + i * grouping.depth(), grouping.depth(), Rounding::kByteLimit);
      chunk.scales[i] = groups[i].scale;
    }
    store_in_pairs(chunk, [&](std::int64_t i) HWY_ATTR {
      return groups[(i << grouping.cuts) / kBrickDepth].shifted(x + i);
    });
  }

  /// `halves(i)` gives the elements from i on, each in the low half of a lane.
  template <class Halves>
  static HWY_INLINE void store_in_pairs(Chunk& chunk, const Halves& halves) {
    alignas(16) static constexpr std::array<std::uint8_t, 16> kOrder{0, 1, 8, 9, 4, 5, 12, 13,
                                                                     0, 0, 0, 0, 0, 0, 0,  0};
    const hn::ScalableTag<std::uint64_t> d64;
    const auto paired = [&](std::int64_t i) HWY_ATTR {
      return hn::BitCast(d64, shuffle_bytes(hn::BitCast(du8, halves(i)), kOrder));
    };
    for (std::int64_t i = 0; i < kBrickDepth; i += 2 * kLanes) {
      hn::StoreU(hn::BitCast(di16, hn::ConcatEven(d64, paired(i + kLanes), paired(i))), di16,
                 chunk.values + i);
    }
  }

  /// Codes are taken as they are.
  static HWY_INLINE void prepare(const std::int8_t* x, const Grouping& /*grouping*/, Chunk& chunk) {
    for (std::int64_t i = 0; i < kBrickDepth; i += 4 * kLanes) {
      const Shorts pairs = hn::BitCast(di16, hn::LoadU(hn::ScalableTag<std::int8_t>(), x + i));
      const Ints even = hn::BitCast(di32, hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)));
      const Ints odd = hn::BitCast(di32, hn::ShiftRight<8>(pairs));
      std::int32_t steps[2 * kLanes];
      hn::StoreInterleaved2(even, odd, di32, steps);
      std::memcpy(chunk.values + i, steps, sizeof(steps));
    }
    chunk.scales[0] = 1;
  }

  static HWY_INLINE Operand operand(Floats word) { return hn::BitCast(di16, word); }
  static HWY_INLINE Sum start(const Chunk& /*x*/, int /*group*/) { return {}; }
  static HWY_INLINE Shorts pair(const Chunk& x, int i) {
    std::int32_t both = 0;
    std::memcpy(&both, x.values + std::ptrdiff_t{2} * i, sizeof(both));
    return hn::BitCast(di16, splat_int(both));
  }
  static HWY_INLINE Sum step(Operand w, const Chunk& x, int i, Sum sum) {
    sum.add(w, pair(x, i));
    return sum;
  }
  static HWY_INLINE Floats finish(Sum sum, Floats scale, const Chunk& x, int group, Floats total) {
    return add_scaled(sum.total(), scale, x.scales[group], total);
  }
  static HWY_INLINE Floats add_scaled(Ints sum, Floats scale, float x_scale, Floats total) {
    return hn::MulAdd(hn::Mul(hn::ConvertTo(df, sum), scale), splat(x_scale), total);
  }
};

/// The same for unsigned codes. Their bias, or an offset, is multiplied with the group's sum of x.
struct OffsetRoute : IntegerRoute {
  struct Chunk : IntegerRoute::Chunk {
    struct {
      std::int32_t start;
      float sum;
    } groups[kMostGroups];
  };

  template <class T>
  static HWY_INLINE void prepare(const T* x, const Grouping& grouping, Chunk& chunk) {
    IntegerRoute::prepare(x, grouping, chunk);
    for (int group = 0; group < 1 << grouping.cuts; ++group) {
      const std::int16_t* values = chunk.values + group * grouping.depth();
      const int sum = std::accumulate(values, values + grouping.depth(), 0);
      chunk.groups[group] = {-grouping.bias * sum, static_cast<float>(sum)};
    }
  }

  static HWY_INLINE Sum start(const Chunk& x, int group) { return Sum(x.groups[group].start); }
  using IntegerRoute::finish;
  static HWY_INLINE Floats finish(Sum sum, Floats scale, Floats offset, const Chunk& x, int group,
                                  Floats total) {
    const Floats shift = hn::Mul(offset, splat(x.groups[group].sum));
    return hn::MulAdd(hn::MulAdd(hn::ConvertTo(df, sum.total()), scale, shift),
                      splat(x.scales[group]), total);
  }
};

/// IntegerRoute for codes on both sides: the totals are integers too, and exact.
struct CodesRoute : IntegerRoute {
  static HWY_INLINE Floats finish(Sum sum, Floats /*scale*/, const Chunk& /*x*/, int /*group*/,
                                  Floats total) {
    return hn::BitCast(df, hn::Add(sum.total(), bits_of(total)));
  }
};

#if ANYBIT_NEON
/// The sums of IntegerRoute from byte products. A 16-bit number is 256 · high + low, both signed,
/// so a product takes four of them. But an instruction does 16, where a widening one does 4, and
/// the looked-up bytes of the weights need no interleaving.
///
/// Steps alternate between the low and the high bytes of four weights: of every eight the even
/// ones, and then the odd.
struct SplitRoute : IntegerRoute {
  using Operand = Ints;
  struct Sum {
    Ints by_256s[3];
    HWY_INLINE Sum() : by_256s{hn::Zero(di32), hn::Zero(di32), hn::Zero(di32)} {}
  };
  static constexpr int kTileRows = 2;

  /// The high byte takes what the low one's sign gives away.
  static constexpr int split(int value) { return (value + 128) ^ 128; }

  /// Eight elements become four words: the low bytes of the even and of the odd, then the high.
  template <class T>
  static HWY_INLINE void prepare(const T* x, const Grouping& grouping, Chunk& chunk) {
    alignas(16) static constexpr std::array<std::uint8_t, 16> kOrder{0, 2, 8, 10, 4, 6, 12, 14,
                                                                     1, 3, 9, 11, 5, 7, 13, 15};
    IntegerRoute::prepare(x, grouping, chunk);
    const Shorts sign = hn::Set(di16, 128);
    for (std::int16_t* at = chunk.values; at != std::end(chunk.values); at += 2 * kLanes) {
      const Bytes halves = hn::BitCast(du8, hn::Xor(hn::Add(hn::LoadU(di16, at), sign), sign));
      hn::StoreU(hn::BitCast(di16, shuffle_bytes(halves, kOrder)), di16, at);
    }
  }

  static HWY_INLINE Operand operand(Floats word) { return bits_of(word); }
  static HWY_INLINE Sum start(const Chunk& /*x*/, int /*group*/) { return {}; }
  static HWY_INLINE Sum step(Operand w, const Chunk& x, int i, Sum sum) {
    const int word = (i & -4) | (i >> 1 & 1);
    const Ints low = hn::BitCast(di32, pair(x, word));
    const Ints high = hn::BitCast(di32, pair(x, word + 2));
    sum.by_256s[i & 1] = multiply_add_quads(w, low, sum.by_256s[i & 1]);
    sum.by_256s[(i & 1) + 1] = multiply_add_quads(w, high, sum.by_256s[(i & 1) + 1]);
    return sum;
  }
  static HWY_INLINE Floats finish(Sum sum, Floats scale, const Chunk& x, int group, Floats total) {
    const Ints upper = hn::Add(hn::ShiftLeft<8>(sum.by_256s[2]), sum.by_256s[1]);
    return add_scaled(hn::Add(hn::ShiftLeft<8>(upper), sum.by_256s[0]), scale, x.scales[group],
                      total);
  }
};
#endif

#if ANYBIT_VNNI
/// bf16 multiply-adds into floats, with the elements in the order of IntegerRoute. x must be bf16,
/// and is not rounded.
struct Bf16Route : IntegerRoute {
  using Sum = Floats;

  template <class T>
  static HWY_INLINE void prepare(const T* x, const Grouping& /*grouping*/, Chunk& chunk) {
    // A chunk of tiny values is raised by a power of two, out of the subnormal range.
    chunk.scales[0] = absmax_of(x, kBrickDepth) < 0x1p-64F ? 0x1p-64F : 1;
    const Floats raise = splat(1 / chunk.scales[0]);
    store_in_pairs(chunk, [&](std::int64_t i) HWY_ATTR {
      return hn::ShiftRight<16>(bits_of(hn::Mul(load_floats(x + i), raise)));
    });
  }

  static HWY_INLINE Sum start(const Chunk& /*x*/, int /*group*/) { return hn::Zero(df); }
  static HWY_INLINE Sum step(Operand w, const Chunk& x, int i, Sum sum) {
    return multiply_add_bf16_pairs(w, pair(x, i), sum);
  }
  static HWY_INLINE Floats finish(Sum sum, Floats scale, const Chunk& x, int /*group*/,
                                  Floats total) {
    return hn::MulAdd(hn::Mul(sum, splat(x.scales[0])), scale, total);
  }
};
#endif

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
