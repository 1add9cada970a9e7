#include "anybit/ops/block_int8.hpp"

#include "anybit/ops/dense.hpp"

namespace anybit::ops {
namespace {

TensorType absmax_for(const Shape& matrix) {
  return {DType::f32, {matrix[0], ceil_div(matrix[1], kInt8Block)}};
}

}  // namespace

OutputTypes QuantizeBlockInt8::infer(const Operands& in) {
  in.floating(0);
  const Shape& x = in.of_rank(0, 2, 2).shape;
  return {TensorType{DType::i8, x}, absmax_for(x)};
}

OutputTypes MatmulBlockInt8::infer(const Operands& in) {
  in.of_dtype(2, {DType::i8});
  const Shape& codes = in.of_rank(2, 2, 2).shape;
  in.expect(3, absmax_for(codes));
  return infer_product(in, codes[1], codes[0], 1);
}

}  // namespace anybit::ops
