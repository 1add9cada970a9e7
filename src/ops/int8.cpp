#include "anybit/ops/int8.hpp"

#include <cmath>

#include "anybit/ops/dense.hpp"
#include "core/text.hpp"

namespace anybit::ops {
namespace {

TensorType block_absmax(const Shape& matrix) {
  return {DType::f32, {matrix[0], ceil_div(matrix[1], kInt8Block)}};
}

/// The shape of a · bᵀ.
template <class Types>
Shape integer_product(const Types& in) {
  const Shape& a = in.a.of_dtype({DType::i8}).of_rank(1).shape();
  const Shape& b = in.b.of_dtype({DType::i8}).of_rank(2, 2).shape();
  if (a.columns() != b[1]) in.a.reject(concat("[..., ", b[1], "] to match b"));
  return a.with_columns(b[0]);
}

template <class Types>
Shape scaled_product(const Types& in) {
  const Shape out = integer_product(in);
  in.bias.expect_bias(out.columns());
  in.b_absmax.expect_flat(DType::f32, out.columns());
  in.a_absmax.expect_flat(DType::f32, out.rows());
  return out;
}

}  // namespace

OutputTypes Int8VectorwiseQuant::infer(const Types& in) const {
  if (std::isnan(threshold) || threshold < 0)
    reject("threshold", concat(threshold), "positive, or 0 for none");
  in.x.floating();
  const Shape& x = in.x.of_rank(1).shape();
  return {TensorType{DType::i8, x}, TensorType{DType::f32, {x.rows()}},
          TensorType{DType::i64, {x.columns()}}};
}

OutputTypes Int8DoubleQuant::infer(const Types& in) const {
  const OutputTypes rows = Int8VectorwiseQuant{threshold}.infer({in.x});
  return {rows[0], rows[1], rows[2], rows[0], TensorType{DType::f32, rows[2].shape}};
}

OutputTypes Int8VectorwiseDequant::infer(const Types& in) const {
  in.absmax.expect_flat(DType::f32, in.codes.of_dtype({DType::i8}).of_rank(1).shape().rows());
  return floating_output(dtype, in.codes.shape());
}

OutputTypes Int8Matmul::infer(const Types& in) {
  const Shape out = integer_product(in);
  if (in.a.shape().columns() >= 1 << 17)
    in.a.reject("less than 131072 wide, or the sums might overflow");
  return TensorType{DType::i32, out};
}

OutputTypes Int8MmDequant::infer(const Types& in) const {
  in.products.of_dtype({DType::i32});
  const Shape& products = in.products.of_rank(1).shape();
  in.bias.expect_bias(products.columns());
  in.a_absmax.expect_flat(DType::f32, products.rows());
  in.b_absmax.expect_flat(DType::f32, products.columns());
  return floating_output(dtype, products);
}

OutputTypes Int8ScaledMatmul::infer(const Types& in) const {
  return floating_output(dtype, scaled_product(in));
}

OutputTypes Int8MixedMatmul::infer(const Types& in) {
  const Shape out = scaled_product(in);
  in.x.expect({in.x.floating().dtype(), in.a.shape()});
  in.outlier_columns.of_dtype({DType::i32, DType::i64});
  return TensorType{in.x.dtype(), out};
}

void Int8MixedMatmul::check_values(std::span<const Tensor> in) {
  const std::int64_t depth = in[at.a].shape().columns();
  for (std::int64_t i = 0; i < in[at.outlier_columns].size(); ++i) {
    if (const std::int64_t column = index_at(in[at.outlier_columns], i);
        column < -1 || column >= depth) {
      throw InvalidArgument(
          concat(name, ": outlier_columns holds ", column, ", but x has ", depth, " columns"));
    }
  }
}

OutputTypes QuantizeBlockInt8::infer(const Types& in) {
  in.x.floating();
  const Shape& x = in.x.of_rank(2, 2).shape();
  return {TensorType{DType::i8, x}, block_absmax(x)};
}

}  // namespace anybit::ops
