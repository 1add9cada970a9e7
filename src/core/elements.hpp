// Reading and writing single elements of any dtype: for code that values clarity over speed.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "anybit/core/tensor.hpp"

namespace anybit {

/// One value in another type. Floats round to nearest even, by way of float32. A conversion to an
/// integer truncates, saturates, and turns NaN into 0.
template <class To, class From>
To convert(From value) {
  using Limits = std::numeric_limits<To>;
  if constexpr (!std::is_integral_v<To>) {
    return static_cast<To>(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<From>) {
    return static_cast<To>(std::clamp<std::int64_t>(value, Limits::min(), Limits::max()));
  } else if constexpr (!std::is_same_v<From, double>) {
    return convert<To>(double{static_cast<float>(value)});
  } else {
    if (std::isnan(value)) return 0;
    if (value <= static_cast<double>(Limits::min())) return Limits::min();
    if (value >= static_cast<double>(Limits::max())) return Limits::max();
    return static_cast<To>(value);
  }
}

inline double load(const Tensor& tensor, std::int64_t index) {
  return visit_dtype(tensor.dtype(), [&]<class T>(T /*type*/) -> double {
    const T value = tensor.data<T>()[index];
    if constexpr (std::is_integral_v<T>) {
      return static_cast<double>(value);
    } else {
      return static_cast<float>(value);
    }
  });
}

inline void store(const Tensor& tensor, std::int64_t index, double value) {
  visit_dtype(tensor.dtype(),
              [&]<class T>(T /*type*/) { tensor.data<T>()[index] = convert<T>(value); });
}

}  // namespace anybit
