#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// exp(x) / Σ exp(x) along `dim`, which counts from the end if negative.
struct Softmax {
  static constexpr std::string_view name = "softmax";
  ANYBIT_INPUTS(x);
  static constexpr std::array by_rows{at.x};
  std::int64_t dim = -1;
  ANYBIT_ATTRIBUTES(dim);
  OutputTypes infer(const Types& in) const;

  bool mixes_rows(const Types& in) const {
    return dim % static_cast<std::int64_t>(in.x.shape().rank()) == 0;
  }

  /// A valid input, seen as [outer, length, inner] with `dim` in the middle.
  struct Extents {
    std::int64_t outer, length, inner;
  };
  Extents extents(const Shape& shape) const;
};

/// x / sqrt(mean(x²) + eps) · weight, along the last dimension.
struct RmsNorm {
  static constexpr std::string_view name = "rms_norm";
  ANYBIT_INPUTS(x, weight);
  static constexpr std::array by_rows{at.x};
  float eps = 1e-5F;
  ANYBIT_ATTRIBUTES(eps);
  OutputTypes infer(const Types& in) const;
};

/// (x - mean(x)) / sqrt(variance(x) + eps) · weight + bias, along the last dimension. The bias is
/// optional.
struct LayerNorm {
  static constexpr std::string_view name = "layer_norm";
  ANYBIT_INPUTS(x, weight, bias);
  static constexpr std::array by_rows{at.x};
  float eps = 1e-5F;
  ANYBIT_ATTRIBUTES(eps);
  OutputTypes infer(const Types& in) const;
};

/// x · weight + bias, along the last dimension. The bias is optional.
struct ScaleColumns {
  static constexpr std::string_view name = "scale_columns";
  ANYBIT_INPUTS(x, weight, bias);
  static constexpr std::array by_rows{at.x};
  static OutputTypes infer(const Types& in);
};

}  // namespace anybit::ops
#pragma GCC visibility pop
