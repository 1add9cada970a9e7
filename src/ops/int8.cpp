#include "anybit/ops/int8.hpp"

#include <cmath>

#include "anybit/ops/dense.hpp"
#include "core/text.hpp"

namespace anybit::ops {
namespace {

TensorType block_absmax(const Shape& matrix) {
  return {DType::f32, {matrix[0], ceil_div(matrix[1], kInt8Block)}};
}

const Shape& codes(const Operands& in, std::size_t index, std::size_t least_rank = 1,
                   std::size_t most_rank = Shape::kMaxRank) {
  in.of_dtype(index, {DType::i8});
  return in.of_rank(index, least_rank, most_rank).shape;
}

/// The shape of a · bᵀ, where a is input 0.
Shape integer_product(const Operands& in, std::size_t b_index) {
  const Shape& a = codes(in, 0);
  const Shape& b = codes(in, b_index, 2, 2);
  if (a.columns() != b[1]) in.reject(0, concat("[..., ", b[1], "] to match b"));
  return a.with_columns(b[0]);
}

Shape scaled_product(const Operands& in) {
  const Shape out = integer_product(in, 2);
  in.expect_bias(1, out.columns());
  in.expect_flat(3, DType::f32, out.columns());
  in.expect_flat(4, DType::f32, out.rows());
  return out;
}

}  // namespace

OutputTypes Int8VectorwiseQuant::infer(const Operands& in) const {
  if (std::isnan(threshold) || threshold < 0)
    in.reject("threshold", concat(threshold), "positive, or 0 for none");
  in.floating(0);
  const Shape& x = in.of_rank(0, 1).shape;
  return {TensorType{DType::i8, x}, TensorType{DType::f32, {x.rows()}},
          TensorType{DType::i64, {x.columns()}}};
}

OutputTypes Int8DoubleQuant::infer(const Operands& in) const {
  const OutputTypes rows = Int8VectorwiseQuant{threshold}.infer(in);
  return {rows[0], rows[1], rows[2], rows[0], TensorType{DType::f32, rows[2].shape}};
}

OutputTypes Int8VectorwiseDequant::infer(const Operands& in) const {
  in.expect_flat(1, DType::f32, codes(in, 0).rows());
  return in.floating_output(dtype, in[0].shape);
}

OutputTypes Int8Matmul::infer(const Operands& in) {
  const Shape out = integer_product(in, 1);
  if (in[0].shape.columns() >= 1 << 17)
    in.reject(0, "less than 131072 wide, or the sums might overflow");
  return TensorType{DType::i32, out};
}

OutputTypes Int8MmDequant::infer(const Operands& in) const {
  in.of_dtype(0, {DType::i32});
  const Shape& products = in.of_rank(0, 1).shape;
  in.expect_bias(1, products.columns());
  in.expect_flat(2, DType::f32, products.rows());
  in.expect_flat(3, DType::f32, products.columns());
  return in.floating_output(dtype, products);
}

OutputTypes Int8ScaledMatmul::infer(const Operands& in) const {
  return in.floating_output(dtype, scaled_product(in));
}

OutputTypes Int8MixedMatmul::infer(const Operands& in) {
  const Shape out = scaled_product(in);
  in.expect(5, {in.floating(5).dtype, in[0].shape});
  in.of_dtype(6, {DType::i32, DType::i64});
  return TensorType{in[5].dtype, out};
}

void Int8MixedMatmul::check_values(std::span<const Tensor> in) {
  const std::int64_t depth = in[0].shape().columns();
  for (std::int64_t i = 0; i < in[6].size(); ++i) {
    if (const std::int64_t column = index_at(in[6], i); column < -1 || column >= depth) {
      throw InvalidArgument(
          concat(name, ": outlier_columns holds ", column, ", but x has ", depth, " columns"));
    }
  }
}

OutputTypes QuantizeBlockInt8::infer(const Operands& in) {
  in.floating(0);
  const Shape& x = in.of_rank(0, 2, 2).shape;
  return {TensorType{DType::i8, x}, block_absmax(x)};
}

OutputTypes Matmul8Bit::infer(const Operands& in) const {
  const Shape& weight = codes(in, 2, 2, 2);
  in.expect(3,
            in[3].shape.rank() == 2 ? block_absmax(weight) : TensorType{DType::f32, {weight[0]}});
  return backward ? infer_product(in, weight[0], weight[1], 1)
                  : infer_product(in, weight[1], weight[0], 1);
}

}  // namespace anybit::ops
