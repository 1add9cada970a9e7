#include "anybit/ops/dense.hpp"

#include "core/text.hpp"

namespace anybit::ops {

TensorType infer_product(const Operands& in, std::int64_t k, std::int64_t n, std::size_t bias) {
  const DType dtype = in.floating(0).dtype;
  const Shape& x = in.of_rank(0, 1).shape;
  if (x.columns() != k) in.reject(0, concat("[..., ", k, "] to match the weight"));
  in.expect_bias(bias, n);
  return {dtype, x.with_columns(n)};
}

OutputTypes Matmul::infer(const Operands& in) {
  const DType dtype = in.floating(0).dtype;
  const Shape& a = in.of_rank(0, 1, 2).shape;
  if (a.rank() == 1) {
    in.expect(1, in[0]);
    return TensorType{dtype, {}};
  }
  const std::int64_t n = in.of_rank(1, 2, 2).shape[1];
  in.expect(1, {dtype, {a[1], n}});
  return TensorType{dtype, {a[0], n}};
}

OutputTypes Linear::infer(const Operands& in) {
  in.floating(1);
  const Shape& weight = in.of_rank(1, 2, 2).shape;
  return infer_product(in, weight[1], weight[0], 2);
}

OutputTypes Transpose::infer(const Operands& in) {
  const TensorType& x = in.of_rank(0, 2, 2);
  return TensorType{x.dtype, {x.shape[1], x.shape[0]}};
}

OutputTypes Reshape::infer(const Operands& in) const {
  const TensorType& x = in.of_rank(0, 1);
  if (shape.rank() == Shape::kMaxRank || shape.size() != x.shape.product(1, x.shape.rank()))
    in.reject("shape", concat(shape), concat("that of one of the rows of ", x));
  std::array<std::int64_t, Shape::kMaxRank> dims{x.shape[0]};
  std::copy(shape.begin(), shape.end(), dims.begin() + 1);
  return TensorType{x.dtype, Shape(std::span(dims.data(), shape.rank() + 1))};
}

OutputTypes Slice::infer(const Operands& in) const {
  const TensorType& x = in.of_rank(0, 1);
  if (first < 0 || count < 0 || count > x.shape.columns() - first) {
    in.reject("the range", concat(count, " columns from ", first), concat("within ", x));
  }
  return TensorType{x.dtype, x.shape.with_columns(count)};
}

OutputTypes Embedding::infer(const Operands& in) const {
  in.floating(0);
  in.of_dtype(1, {DType::i32, DType::i64});
  const Shape& ids = in.of_rank(1, 0, Shape::kMaxRank - 1).shape;
  std::array<std::int64_t, Shape::kMaxRank> dims{};
  *std::copy(ids.begin(), ids.end(), dims.begin()) = in.of_rank(0, 2, 2).shape[1];
  return in.floating_output(dtype, Shape(std::span(dims.data(), ids.rank() + 1)));
}

void Embedding::check_values(std::span<const Tensor> in) {
  const std::int64_t rows = in[0].shape()[0];
  for (std::int64_t i = 0; i < in[1].size(); ++i) {
    if (const std::int64_t id = index_at(in[1], i); id < 0 || id >= rows) {
      throw InvalidArgument(
          concat(name, ": ids holds ", id, ", but the table has ", rows, " rows"));
    }
  }
}

}  // namespace anybit::ops
