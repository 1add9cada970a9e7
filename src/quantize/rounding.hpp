// Chooses a matrix's scales and codes, in any format, so that the loss of moments.hpp is small.
#pragma once

#include "anybit/core/function_ref.hpp"
#include "anybit/ops/format.hpp"
#include "quantize/moments.hpp"

namespace anybit::quantizer {

/// Some neighbouring rows of a matrix.
struct Rounded {
  std::int64_t first;
  /// As the format stores them, but that each code has a byte.
  MatrixInputs<Tensor> stored;
  /// f32: what those stand for.
  Tensor weights;
};

/// Hands the rows to `take` in order, and gives their loss. The format's groups must divide a row
/// and a panel of `Triangle`, and be together in the feedback's order.
double round_matrix(const Tensor& weights, const Feedback& feedback, const WeightFormat& format,
                    DType floats, FunctionRef<void(const Rounded&)> take);

}  // namespace anybit::quantizer
