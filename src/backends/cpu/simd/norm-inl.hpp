// The arithmetic of the norms, for their own kernels and for the products that begin with one.
#if defined(ANYBIT_CPU_SIMD_NORM_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_SIMD_NORM_INL
#undef ANYBIT_CPU_SIMD_NORM_INL
#else
#define ANYBIT_CPU_SIMD_NORM_INL
#endif

#include <cmath>

#include "anybit/ops/product.hpp"
#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// What a norm does to one row before its columns are scaled: (x - mean) · scale.
struct RowNorm {
  float mean = 0;
  float scale = 1;

  template <class T>
  static RowNorm of(const T* x, std::int64_t width, Norm norm, float eps) {
    RowNorm result;
    if (norm == Norm::none) return result;
    const auto count = static_cast<double>(width);
    if (norm == Norm::layer) {
      const auto element = [&](std::int64_t i, auto part) HWY_ATTR { return part.load(x + i); };
      result.mean = static_cast<float>(sum_over(0, width, element) / count);
    }
    const Floats mean = splat(result.mean);
    const double squares = sum_over(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
      const Floats centred = hn::Sub(part.load(x + i), mean);
      return hn::Mul(centred, centred);
    });
    result.scale = static_cast<float>(1 / std::sqrt(squares / count + eps));
    return result;
  }

  /// To any `count` elements of that row. The bias may be null.
  template <class T>
  void apply(const T* x, std::int64_t count, const T* weight, const T* bias, T* out) const {
    const Floats shift = splat(mean);
    const Floats factor = splat(scale);
    for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
      const Floats scaled =
          hn::Mul(hn::Mul(hn::Sub(part.load(x + i), shift), factor), part.load(weight + i));
      part.store(bias != nullptr ? hn::Add(scaled, part.load(bias + i)) : scaled, out + i);
    });
  }
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
