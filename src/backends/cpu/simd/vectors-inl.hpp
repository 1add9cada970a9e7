// Vectors of floats, loaded from and stored to any floating-point dtype.
#if defined(ANYBIT_CPU_SIMD_VECTORS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_SIMD_VECTORS_INL
#undef ANYBIT_CPU_SIMD_VECTORS_INL
#else
#define ANYBIT_CPU_SIMD_VECTORS_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "anybit/core/tensor.hpp"

// Emulated vectors are loops themselves, and unrolled they take five times as long to compile.
#undef ANYBIT_UNROLL
#if HWY_TARGET == HWY_EMU128
#define ANYBIT_UNROLL(factor)
#else
#define ANYBIT_UNROLL(factor) HWY_UNROLL(factor)
#endif

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> df;
inline constexpr hn::ScalableTag<std::int32_t> di32;
inline constexpr hn::ScalableTag<std::uint32_t> du32;
inline constexpr hn::ScalableTag<std::int16_t> di16;
inline constexpr hn::ScalableTag<std::uint16_t> du16;
inline constexpr hn::ScalableTag<std::uint8_t> du8;
/// As many narrower lanes as `df` has.
template <class T>
using Narrow = hn::Rebind<T, hn::ScalableTag<float>>;

using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<std::int32_t>>;
using Shorts = hn::Vec<hn::ScalableTag<std::int16_t>>;
using Bytes = hn::Vec<hn::ScalableTag<std::uint8_t>>;

/// Floats per vector. The build leaves out the instruction sets whose width is not a constant.
inline constexpr std::int64_t kLanes = HWY_LANES(float);
inline constexpr bool kHas32Registers = HWY_ARCH_ARM_A64 || kLanes == 16;
/// Elsewhere Highway emulates f16, without infinities or correct rounding, so we do it ourselves.
inline constexpr bool kHasF16Conversion =
    HWY_TARGET != HWY_EMU128 && (HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && kLanes >= 8));

HWY_INLINE Floats splat(float value) { return hn::Set(df, value); }
HWY_INLINE Ints splat_int(std::int32_t value) { return hn::Set(di32, value); }
HWY_INLINE Ints bits_of(Floats v) { return hn::BitCast(di32, v); }
HWY_INLINE float max_of_lanes(Floats v) { return hn::GetLane(hn::MaxOfLanes(df, v)); }

/// |v| as integers. They order as the floats do, with NaN on top, so their maximum keeps a NaN.
HWY_INLINE Ints magnitude_bits(Floats v) { return hn::And(bits_of(v), splat_int(0x7FFFFFFF)); }
HWY_INLINE float largest_magnitude(Ints magnitudes) {
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(di32, magnitudes)));
}

/// `bits >> kShift` for non-negative lanes, rounded to nearest, ties to even.
template <int kShift>
HWY_INLINE Ints shift_rounding(Ints bits) {
  const Ints odd = hn::And(hn::ShiftRight<kShift>(bits), splat_int(1));
  const Ints sum = hn::Add(hn::Add(bits, odd), splat_int((1 << (kShift - 1)) - 1));
  return hn::ShiftRight<kShift>(sum);
}

HWY_INLINE Floats from_f16(hn::Vec<Narrow<std::uint16_t>> f16) {
  if constexpr (kHasF16Conversion)
    return hn::PromoteTo(df, hn::BitCast(Narrow<hwy::float16_t>(), f16));
  const Ints halves = hn::PromoteTo(di32, f16);
  const Ints rest = hn::And(halves, splat_int(0x7FFF));
  const Ints shifted = hn::ShiftLeft<13>(rest);
  const Ints subnormal = bits_of(hn::Mul(hn::ConvertTo(df, rest), splat(0x1p-24F)));
  Ints bits = hn::Add(shifted, splat_int((127 - 15) << 23));
  bits = hn::IfThenElse(hn::Lt(rest, splat_int(0x0400)), subnormal, bits);
  bits =
      hn::IfThenElse(hn::Gt(rest, splat_int(0x7BFF)), hn::Or(shifted, splat_int(0x7F800000)), bits);
  return hn::BitCast(df, hn::Or(bits, hn::ShiftLeft<16>(hn::Xor(halves, rest))));
}

/// Stores 15-bit magnitudes with the signs of `v`.
HWY_INLINE void store_halves(Ints magnitudes, Floats v, void* to) {
  const Ints sign = hn::And(hn::ShiftRight<16>(bits_of(v)), splat_int(-0x8000));
  const Narrow<std::int16_t> d;
  hn::StoreU(hn::DemoteTo(d, hn::Or(magnitudes, sign)), d, static_cast<std::int16_t*>(to));
}

HWY_INLINE Floats load_floats(const float* from) { return hn::LoadU(df, from); }

HWY_INLINE Floats load_floats(const BFloat16* from) {
  return hn::BitCast(
      df, hn::ShiftLeft<16>(hn::PromoteTo(di32, hn::LoadU(Narrow<std::uint16_t>(), &from->bits))));
}

HWY_INLINE Floats load_floats(const Float16* from) {
  return from_f16(hn::LoadU(Narrow<std::uint16_t>(), &from->bits));
}

HWY_INLINE void store_floats(Floats v, float* to) { hn::StoreU(v, df, to); }

HWY_INLINE void store_floats(Floats v, BFloat16* to) {
  // The cap turns every NaN into the same quiet one, whose rounding cannot carry.
  const Ints magnitude = magnitude_bits(v);
  const auto is_nan = hn::Gt(magnitude, splat_int(0x7F800000));
  store_halves(shift_rounding<16>(hn::IfThenElse(is_nan, splat_int(0x7FC00000), magnitude)), v, to);
}

HWY_INLINE void store_floats(Floats v, Float16* to) {
  if constexpr (kHasF16Conversion) {
    const Narrow<std::uint16_t> d;
    hn::StoreU(hn::BitCast(d, hn::DemoteTo(Narrow<hwy::float16_t>(), v)), d, &to->bits);
  } else {
    const Ints magnitude = magnitude_bits(v);
    const Ints finite = hn::Min(magnitude, bits_of(splat(65536.0F)));
    // Next to 0.5, floats are spaced like the subnormals of f16, so the addition rounds for us.
    const Ints subnormal =
        hn::Sub(bits_of(hn::Add(hn::BitCast(df, finite), splat(0.5F))), bits_of(splat(0.5F)));
    Ints half = shift_rounding<13>(hn::Sub(finite, splat_int((127 - 15) << 23)));
    half = hn::IfThenElse(hn::Lt(finite, bits_of(splat(0x1p-14F))), subnormal, half);
    half = hn::IfThenElse(hn::Gt(magnitude, splat_int(0x7F800000)), splat_int(0x7E00), half);
    store_halves(half, v, to);
  }
}

/// Integers of 8 or 32 bits.
template <class T>
HWY_INLINE Ints load_widened(const T* from) {
  if constexpr (sizeof(T) == 4) {
    return hn::LoadU(di32, from);
  } else {
    return hn::PromoteTo(di32, hn::LoadU(Narrow<T>(), from));
  }
}

/// A whole vector's worth of an array. See `for_each_vector`.
struct FullVector {
  template <class T>
  HWY_INLINE Floats load(const T* from) const {
    return load_floats(from);
  }
  template <class T>
  HWY_INLINE void store(Floats v, T* to) const {
    store_floats(v, to);
  }
  template <class T>
  HWY_INLINE Ints load_ints(const T* from) const {
    return load_widened(from);
  }
  /// Saturates.
  template <class T>
  HWY_INLINE void store_bytes(Ints v, T* to) const {
    hn::StoreU(hn::DemoteTo(Narrow<T>(), v), Narrow<T>(), to);
  }
  HWY_INLINE static Floats fill_rest(Floats v, float /*filler*/) { return v; }
};

/// The last few elements of an array. They go through the same vector code as all the others, by
/// way of a buffer, so an element's result never depends on where a range was cut.
struct Tail {
  std::int64_t count;

  /// The other lanes are zero.
  template <class T>
  HWY_NOINLINE Floats load(const T* from) const {
    T buffer[kLanes] = {};
    std::copy_n(from, count, buffer);
    return load_floats(buffer);
  }
  template <class T>
  HWY_NOINLINE void store(Floats v, T* to) const {
    T buffer[kLanes];
    store_floats(v, buffer);
    std::copy_n(buffer, count, to);
  }
  template <class T>
  HWY_NOINLINE Ints load_ints(const T* from) const {
    T buffer[kLanes] = {};
    std::copy_n(from, count, buffer);
    return load_widened(buffer);
  }
  template <class T>
  HWY_NOINLINE void store_bytes(Ints v, T* to) const {
    T buffer[kLanes];
    FullVector().store_bytes(v, buffer);
    std::copy_n(buffer, count, to);
  }
  HWY_INLINE Floats fill_rest(Floats v, float filler) const {
    return hn::IfThenElse(hn::FirstN(df, static_cast<std::size_t>(count)), v, splat(filler));
  }
};

/// Calls `body(i, part)` for each vector of [begin, end), where `part` is FullVector or Tail.
template <class Body>
HWY_INLINE void for_each_vector(std::int64_t begin, std::int64_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, FullVector{});
  if (begin < end) body(begin, Tail{end - begin});
}

/// out[i] = function(inputs[i]...), on vectors.
template <class T, class Function, class... Inputs>
HWY_INLINE void map_range(std::int64_t begin, std::int64_t end, T* out, const Function& function,
                          const Inputs*... inputs) {
  for_each_vector(begin, end, [&](std::int64_t i, auto part) HWY_ATTR {
    part.store(function(part.load(inputs + i)...), out + i);
  });
}

template <class From, class To>
void convert_floats(const From* from, std::int64_t count, To* to) {
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    part.store(part.load(from + i), to + i);
  });
}

/// Reads `count` elements of a floating-point tensor, from `first` on.
inline void read_floats(const Tensor& x, std::int64_t first, std::int64_t count, float* to) {
  visit_floating(x.dtype(), [&]<class T>(T) { convert_floats(x.data<T>() + first, count, to); });
}

/// The same elements where they are, if they are floats already, and otherwise in `buffer`.
inline float* as_floats(const Tensor& x, std::int64_t first, std::int64_t count, float* buffer) {
  if (x.dtype() == DType::f32) return x.data<float>() + first;
  read_floats(x, first, count, buffer);
  return buffer;
}

inline void write_floats(const float* from, std::int64_t count, const Tensor& out,
                         std::int64_t first) {
  visit_floating(out.dtype(),
                 [&]<class T>(T) { convert_floats(from, count, out.data<T>() + first); });
}

template <class From, class To>
void scale_ints(const From* from, std::int64_t count, float scale, To* to) {
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    part.store(hn::Mul(hn::ConvertTo(df, part.load_ints(from + i)), splat(scale)), to + i);
  });
}

/// The largest magnitude; NaN if there is one.
template <class T>
HWY_INLINE float absmax_of(const T* x, std::int64_t count) {
  Ints largest = hn::Zero(di32);
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    largest = hn::Max(largest, magnitude_bits(part.load(x + i)));
  });
  return largest_magnitude(largest);
}

/// Adds up vector after vector of an array, in an order that does not depend on their width.
/// Elements that are 16 apart share a running sum. In the end, the upper half of those sums is
/// added to the lower, until one is left. That gives the same whichever of them comes first, so the
/// array may begin with any number of zeros.
class LaneSums {
 public:
  HWY_INLINE LaneSums() {
    for (Floats& sum : sums_) sum = hn::Zero(df);
  }

  HWY_INLINE void add(Floats next) {
    const Floats sum = hn::Add(sums_[0], next);
    for (int i = 1; i < kVectors; ++i) sums_[i - 1] = sums_[i];
    sums_[kVectors - 1] = sum;
  }

  HWY_INLINE float total() {
    for (int half = kVectors / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums_[i] = hn::Add(sums_[i], sums_[half + i]);
    }
    return fold(df, sums_[0]);
  }

 private:
  static constexpr int kVectors = 16 / kLanes;

  template <class D>
  static HWY_INLINE float fold(D /*d*/, hn::Vec<D> v) {
    if constexpr (hn::MaxLanes(D()) == 1) {
      return hn::GetLane(v);
    } else {
      const hn::Half<D> half;
      return fold(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
    }
  }

  Floats sums_[kVectors];
};

/// Σ term(i, part) over [begin, end). Runs of floats are added up in double, so the error does not
/// grow with the length.
template <class Term>
HWY_INLINE double sum_over(std::int64_t begin, std::int64_t end, const Term& term) {
  constexpr std::int64_t kRun = 1024;
  double total = 0;
  for (; begin < end; begin += kRun) {
    LaneSums sums;
    for_each_vector(begin, std::min(begin + kRun, end), [&](std::int64_t i, auto part) HWY_ATTR {
      sums.add(part.fill_rest(term(i, part), 0));
    });
    total += sums.total();
  }
  return total;
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
