#include "anybit/ops/dense.hpp"

#include "core/text.hpp"

namespace anybit::ops {

TensorType infer_product(const Operand& x, const Operand& bias, std::int64_t k, std::int64_t n) {
  if (x.floating().of_rank(1).shape().columns() != k)
    x.reject(concat("[..., ", k, "] to match the weight"));
  bias.expect_bias(n);
  return {x.dtype(), x.shape().with_columns(n)};
}

OutputTypes Matmul::infer(const Types& in) {
  const DType dtype = in.a.floating().dtype();
  const Shape& a = in.a.of_rank(1, 2).shape();
  if (a.rank() == 1) {
    in.b.expect(in.a.type());
    return TensorType{dtype, {}};
  }
  const std::int64_t n = in.b.of_rank(2, 2).shape()[1];
  in.b.expect({dtype, {a[1], n}});
  return TensorType{dtype, {a[0], n}};
}

OutputTypes AddLora::infer(const Types& in) const {
  const Shape& y = in.y.of_dtype({DType::f32}).of_rank(single ? 1 : 2).shape();
  const std::size_t dims = single ? 2 : 3;
  const Shape& a = in.a.of_dtype({DType::f32}).of_rank(dims, dims).shape();
  in.x.expect({DType::f32, y.with_columns(a.columns())});
  in.b.expect({DType::f32, a.with(dims - 2, y.columns()).with_columns(a[dims - 2])});
  if (single) {
    in.adapters.expect_absent("for a single adapter");
  } else {
    in.adapters.expect({DType::i32, {in.y.of_rank(2, 2).shape()[0]}});
  }
  return in.y.type();
}

void AddLora::check_values(std::span<const Tensor> in) const {
  if (single) return;
  const std::int64_t count = in[at.a].shape()[0];
  for (const std::int32_t adapter : in[at.adapters].span<std::int32_t>()) {
    if (adapter < 0 || adapter > count)
      throw InvalidArgument(concat(name, ": adapters holds ", adapter, ", but there are ", count));
  }
}

OutputTypes Transpose::infer(const Types& in) {
  const TensorType& x = in.x.of_rank(2, 2).type();
  return TensorType{x.dtype, {x.shape[1], x.shape[0]}};
}

OutputTypes Reshape::infer(const Types& in) const {
  const TensorType& x = in.x.of_rank(1).type();
  if (shape.rank() == Shape::kMaxRank || shape.size() != x.shape.product(1, x.shape.rank()))
    reject("shape", concat(shape), concat("that of one of the rows of ", x));
  std::array<std::int64_t, Shape::kMaxRank> dims{x.shape[0]};
  std::copy(shape.begin(), shape.end(), dims.begin() + 1);
  return TensorType{x.dtype, Shape(std::span(dims.data(), shape.rank() + 1))};
}

OutputTypes Slice::infer(const Types& in) const {
  const TensorType& x = in.x.of_rank(1).type();
  if (first < 0 || count < 0 || count > x.shape.columns() - first) {
    reject("the range", concat(count, " columns from ", first), concat("within ", x));
  }
  return TensorType{x.dtype, x.shape.with_columns(count)};
}

OutputTypes GatherColumns::infer(const Types& in) {
  const TensorType& x = in.x.of_rank(1).type();
  const std::int64_t count = in.columns.of_dtype({DType::i32}).of_rank(1, 1).shape()[0];
  return TensorType{x.dtype, x.shape.with_columns(count)};
}

OutputTypes Embedding::infer(const Types& in) const {
  in.table.floating();
  in.ids.of_dtype({DType::i32, DType::i64});
  const Shape& ids = in.ids.of_rank(0, Shape::kMaxRank - 1).shape();
  std::array<std::int64_t, Shape::kMaxRank> dims{};
  *std::copy(ids.begin(), ids.end(), dims.begin()) = in.table.of_rank(2, 2).shape()[1];
  return floating_output(dtype, Shape(std::span(dims.data(), ids.rank() + 1)));
}

void Embedding::check_values(std::span<const Tensor> in) {
  check_rows(name, in[at.ids], in[at.table].shape()[0]);
}

void check_rows(std::string_view op, const Tensor& ids, std::int64_t rows) {
  for (std::int64_t i = 0; i < ids.size(); ++i) {
    if (const std::int64_t id = index_at(ids, i); id < 0 || id >= rows)
      throw InvalidArgument(concat(op, ": ids holds ", id, ", but the table has ", rows, " rows"));
  }
}

}  // namespace anybit::ops
