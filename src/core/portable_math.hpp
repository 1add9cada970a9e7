// Elementary functions that give the same bits on every system. The C library's do not: they differ
// between its versions, and even between CPUs. These use only the operations that IEEE 754 rounds
// in one way, which the build does not let the compiler fuse.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <numbers>

namespace anybit::portable {

/// 1/first! + x/(first + step)! + x²/(first + 2 · step)! + ..., up to `last`.
template <int kFirst, int kStep, int kLast, std::floating_point T>
[[gnu::always_inline]] inline T taylor_series(T x) {
  constexpr double kFactorial = [] {
    double product = 1;
    for (int i = 2; i <= kFirst; ++i) product *= i;
    return product;
  }();
  constexpr auto kTerm = static_cast<T>(1 / kFactorial);
  if constexpr (kFirst == kLast) {
    return kTerm;
  } else {
    return kTerm + x * taylor_series<kFirst + kStep, kStep, kLast>(x);
  }
}

/// x = multiple · unit + rest, where the multiple is the nearest whole number.
template <std::floating_point T>
struct Reduced {
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;

  /// `short_unit` is the unit in so few bits that its product with the multiple is exact.
  Reduced(T x, double unit, double short_unit) {
    // Adding this rounds to a whole number, and leaves that in the low bits.
    constexpr auto kShift = static_cast<T>(Bits{3} << (kFractionBits - 1));
    const T shifted = x * static_cast<T>(1 / unit) + kShift;
    const T whole = shifted - kShift;
    multiple = std::bit_cast<Bits>(shifted);
    rest = (x - whole * static_cast<T>(short_unit)) - whole * static_cast<T>(unit - short_unit);
  }

  /// Only its low bits are right.
  Bits multiple;
  T rest;
};

/// Within 2 + |x| / 2 units in the last place of a double, and 2 of a float. A result that would be
/// subnormal is 0, and one in the last binade is infinite. It has no branch, so a loop over it can
/// be vectorized.
template <std::floating_point T>
[[gnu::always_inline]] inline T exp(T x) {
  using Bits = typename Reduced<T>::Bits;
  constexpr int kTop = std::numeric_limits<T>::max_exponent;
  constexpr auto kLeast = static_cast<T>((2.01 - kTop) * std::numbers::ln2);
  constexpr auto kMost = static_cast<T>((kTop - 1) * std::numbers::ln2);
  const Reduced<T> reduced(x, std::numbers::ln2, 0x1.63p-1);
  const auto power =
      std::bit_cast<T>((reduced.multiple << Reduced<T>::kFractionBits) + std::bit_cast<Bits>(T{1}));
  const T value = taylor_series<0, 1, sizeof(T) == 4 ? 7 : 13>(reduced.rest) * power;
  const Bits too_small = Bits{0} - (x < kLeast);
  const Bits too_large = Bits{0} - (x > kMost);
  const auto infinity = std::bit_cast<Bits>(std::numeric_limits<T>::infinity());
  return std::bit_cast<T>((std::bit_cast<Bits>(value) & ~(too_small | too_large)) |
                          (infinity & too_large));
}

/// Within 4 units in the last place.
inline double log(double x) {
  if (!(x > 0 && std::isfinite(x))) return x == 0 ? -HUGE_VAL : x < 0 ? NAN : x;
  int exponent = 0;
  std::frexp(x * (1 / std::numbers::sqrt2), &exponent);
  // With m between √½ and √2, log m = 2 · (s + s³/3 + s⁵/5 + ...).
  const double m = std::ldexp(x, -exponent);
  const double s = (m - 1) / (m + 1);
  double series = 0;
  for (int odd = 21; odd > 0; odd -= 2) series = series * (s * s) + 2.0 / odd;
  return exponent * std::numbers::ln2 + s * series;
}

/// For a base that is not negative.
inline double pow(double base, double exponent) {
  return exponent == 0 ? 1 : exp(exponent * log(base));
}

struct Turn {
  double cos, sin;
};

/// Within 10⁻¹³ + 10⁻¹⁶ · |angle|.
inline Turn cos_and_sin(double angle) {
  if (std::fabs(angle) > 0x1p28) angle = std::fmod(angle, 2 * std::numbers::pi);
  const Reduced<double> quarters(angle, std::numbers::pi / 2, std::numbers::pi_v<float> / 2);
  const double square = -quarters.rest * quarters.rest;
  const double cos = taylor_series<0, 2, 14>(square);
  const double sin = taylor_series<1, 2, 13>(square) * quarters.rest;
  const std::array cosines{cos, -sin, -cos, sin};
  return {cosines[quarters.multiple % 4], cosines[(quarters.multiple + 3) % 4]};
}

}  // namespace anybit::portable
