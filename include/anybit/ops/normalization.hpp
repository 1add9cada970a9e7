#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// exp(x) / Σ exp(x) along `dim`, which counts from the end if negative.
struct Softmax {
  static constexpr std::string_view name = "softmax";
  static constexpr std::array inputs{"x"};
  std::int64_t dim = -1;
  OutputTypes infer(const Operands& in) const;

  /// A valid input, seen as [outer, length, inner] with `dim` in the middle.
  struct Extents {
    std::int64_t outer, length, inner;
  };
  Extents extents(const Shape& shape) const;
};

/// x / sqrt(mean(x²) + eps) · weight, along the last dimension.
struct RmsNorm {
  static constexpr std::string_view name = "rms_norm";
  static constexpr std::array inputs{"x", "weight"};
  float eps = 1e-5F;
  OutputTypes infer(const Operands& in) const;
};

/// (x - mean(x)) / sqrt(variance(x) + eps) · weight + bias, along the last dimension. The bias is
/// optional.
struct LayerNorm {
  static constexpr std::string_view name = "layer_norm";
  static constexpr std::array inputs{"x", "weight", "bias"};
  float eps = 1e-5F;
  OutputTypes infer(const Operands& in) const;
};

/// x · weight + bias, along the last dimension. The bias is optional.
struct ScaleColumns {
  static constexpr std::string_view name = "scale_columns";
  static constexpr std::array inputs{"x", "weight", "bias"};
  static OutputTypes infer(const Operands& in);
};

}  // namespace anybit::ops
#pragma GCC visibility pop
