// Chooses a matrix's scales and codes, in any format, so that the loss of moments.hpp is small.
#pragma once

#include "anybit/core/function_ref.hpp"
#include "io/quantized/layer.hpp"
#include "quantize/grid.hpp"
#include "quantize/moments.hpp"

namespace anybit::quantizer {

/// Each member of `stored` has as many bytes for each of `count` rows.
inline io::RowOut row_in(const MatrixInputs<Tensor>& stored, std::int64_t i, std::int64_t count) {
  return transformed(stored, [&](const Tensor& all) {
    return all.defined() ? reinterpret_cast<std::uint8_t*>(all.raw()) +
                               i * static_cast<std::int64_t>(all.bytes()) / count
                         : nullptr;
  });
}

/// Some neighbouring rows of a matrix.
struct Rounded {
  std::int64_t first;
  /// As a reader of `io::RowOut` gives them: but for vectors, each code has a byte.
  MatrixInputs<Tensor> stored;
  /// f32: what those stand for, with a column for each input.
  Tensor weights;
};

/// What a format asks of the order in which columns are rounded.
std::vector<std::int64_t> groups_of(const WeightFormat& format);

/// Hands the rows to `take` in order, and gives their loss. The format's groups must divide a row
/// and a panel of `Triangle`, and be together in the feedback's order.
double round_matrix(const Tensor& weights, const Feedback& feedback, const Encoding& encoding,
                    FunctionRef<void(const Rounded&)> take);

}  // namespace anybit::quantizer
