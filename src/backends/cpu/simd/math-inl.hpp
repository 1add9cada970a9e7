// Transcendental functions on vectors. NaN goes in, NaN comes out.
#if defined(ANYBIT_CPU_SIMD_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_SIMD_MATH_INL
#undef ANYBIT_CPU_SIMD_MATH_INL
#else
#define ANYBIT_CPU_SIMD_MATH_INL
#endif

#include <numbers>

#include "anybit/ops/product.hpp"
#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// c0 + x (c1 + x (c2 + ...))
template <class... More>
HWY_INLINE Floats polynomial(Floats x, float first, More... more) {
  if constexpr (sizeof...(more) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, more...), x, splat(first));
  }
}

/// Makes each x <= 0 into exp(x), to about one unit in the last place. Results below 2^-126 become
/// 0. Each step waits for the one before, so it pays to take several vectors through them together.
template <int kCount>
HWY_INLINE void exp_of_negatives(Floats (&x)[kCount]) {
  // x = n ln 2 + r. Adding 1.5 · 2^23 rounds n and leaves it in the low bits.
  const Floats magic = splat(0x1.8p23F);
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr float kLn2High = 0x1.63p-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  Floats shifted[kCount], r[kCount], series[kCount];
  ANYBIT_UNROLL(4)
  for (int i = 0; i < kCount; ++i) {
    shifted[i] = hn::MulAdd(x[i], splat(std::numbers::log2e_v<float>), magic);
    const Floats n = hn::Sub(shifted[i], magic);
    r[i] = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x[i]));
    series[i] = splat(1.0F / 5040);
  }
  ANYBIT_UNROLL(7)
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1.0F, 1.0F}) {
    ANYBIT_UNROLL(4)
    for (int i = 0; i < kCount; ++i) series[i] = hn::MulAdd(series[i], r[i], splat(term));
  }
  ANYBIT_UNROLL(4)
  for (int i = 0; i < kCount; ++i) {
    const Ints power = hn::Add(hn::ShiftLeft<23>(bits_of(shifted[i])), bits_of(splat(1)));
    x[i] =
        hn::IfThenZeroElse(hn::Lt(x[i], splat(-87.3F)), hn::Mul(series[i], hn::BitCast(df, power)));
  }
}

HWY_INLINE Floats exp_of_negative(Floats x) {
  Floats one[1] = {x};
  exp_of_negatives(one);
  return one[0];
}

/// 1 / (1 + exp(-x))
HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(hn::Neg(hn::Abs(x)));
  const Floats numerator = hn::IfThenElse(hn::Lt(x, hn::Zero(df)), small, splat(1));
  return hn::Div(numerator, hn::Add(small, splat(1)));
}

/// cap · tanh(x / cap)
HWY_INLINE Floats soft_capped(Floats x, float cap) {
  const Floats u = hn::Div(x, splat(cap));
  const Floats small = exp_of_negative(hn::Mul(hn::Abs(u), splat(-2)));
  const Floats size = hn::Div(hn::Sub(splat(1), small), hn::Add(splat(1), small));
  return hn::Mul(hn::CopySign(size, u), splat(cap));
}

/// The normal distribution function, to 1e-7 (Abramowitz and Stegun, formula 7.1.26).
HWY_INLINE Floats normal_cdf(Floats x) {
  const Floats z = hn::Mul(hn::Abs(x), splat(std::numbers::sqrt2_v<float> / 2));
  const Floats t = hn::Div(splat(1), hn::MulAdd(z, splat(0.3275911F), splat(1)));
  const Floats series =
      polynomial(t, 0.0F, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F);
  const Floats tail =
      hn::Mul(hn::Mul(series, splat(0.5F)), exp_of_negative(hn::Neg(hn::Mul(z, z))));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(df)), tail, hn::Sub(splat(1), tail));
}

/// An activation is x times a share of it that passes.
struct Share {
  Floats value, slope;
};

/// Calls `visitor` with the activation's share as a function of a vector.
template <class Visitor>
HWY_INLINE void visit_share(Activation activation, const Visitor& visitor) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  // (1 + tanh u) / 2 = sigmoid(2 u)
  constexpr auto kScale = static_cast<float>(2 * sqrt2 * inv_sqrtpi);
  const auto sigmoid_of = [](Floats u, Floats slope_of_u) HWY_ATTR {
    const Floats value = sigmoid(u);
    return Share{value, hn::Mul(hn::NegMulAdd(value, value, value), slope_of_u)};
  };
  switch (activation) {
    case Activation::relu:
      return visitor([](Floats x) HWY_ATTR {
        return Share{hn::IfThenElseZero(hn::Gt(x, hn::Zero(df)), splat(1)), hn::Zero(df)};
      });
    case Activation::silu:
      return visitor([=](Floats x) HWY_ATTR { return sigmoid_of(x, splat(1)); });
    case Activation::gelu:
      return visitor([](Floats x) HWY_ATTR {
        const Floats bell = exp_of_negative(hn::Mul(hn::Mul(x, x), splat(-0.5F)));
        return Share{normal_cdf(x), hn::Mul(bell, splat(static_cast<float>(inv_sqrtpi / sqrt2)))};
      });
    case Activation::gelu_tanh:
      return visitor([=](Floats x) HWY_ATTR {
        const Floats square = hn::Mul(x, x);
        return sigmoid_of(hn::Mul(x, polynomial(square, kScale, kScale * 0.044715F)),
                          polynomial(square, kScale, 3 * kScale * 0.044715F));
      });
    case Activation::none:
      return visitor([](Floats /*x*/) HWY_ATTR { return Share{splat(1), hn::Zero(df)}; });
  }
}

/// The same with the activation itself. For `none` it does not.
template <class Visitor>
HWY_INLINE void visit_activation(Activation activation, const Visitor& visitor) {
  if (activation == Activation::none) return;
  if (activation == Activation::relu) {  // 0 · x would be NaN for -∞.
    return visitor([](Floats x)
                       HWY_ATTR { return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(df)), x); });
  }
  visit_share(activation, [&](const auto& share) HWY_ATTR {
    visitor([&](Floats x) HWY_ATTR { return hn::Mul(x, share(x).value); });
  });
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
