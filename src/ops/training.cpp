#include "anybit/ops/training.hpp"

#include <cmath>

#include "anybit/ops/normalization.hpp"
#include "core/text.hpp"

namespace anybit::ops {

OutputTypes RmsNormBackward::infer(const Types& in) const {
  in.grad.expect(RmsNorm{eps}.infer({in.x, in.weight})[0]);
  return in.x.type();
}

OutputTypes GateBackward::infer(const Types& in) {
  in.grad.expect(Gate::infer({in.a, in.b})[0]);
  return {in.a.type(), in.b.type()};
}

OutputTypes LoraBranch::infer(const Types& in) {
  const Shape& x = in.x.of_dtype({DType::f32}).of_rank(1).shape();
  const std::int64_t rank = in.a.of_rank(2, 2).shape()[0];
  const std::int64_t width = in.b.of_rank(2, 2).shape()[0];
  in.a.expect({DType::f32, {rank, x.columns()}});
  in.b.expect({DType::f32, {width, rank}});
  in.y.expect({DType::f32, x.with_columns(width)});
  return TensorType{DType::f32, {x.rows(), rank}};
}

OutputTypes LoraBranchBackward::infer(const Types& in) {
  in.narrow.expect(LoraBranch::infer({in.x, in.a, in.b, in.grad})[0]);
  in.for_x.expect_if_given(in.x.type());
  return {in.a.type(), in.b.type()};
}

OutputTypes CrossEntropy::infer(const Types& in) const {
  if (!std::isfinite(cap) || cap < 0) reject("cap", concat(cap), "finite and not negative");
  const Shape rows{in.logits.floating().of_rank(2, 2).shape()[0]};
  in.labels.expect({DType::i64, rows});
  return TensorType{DType::f32, rows};
}

void CrossEntropy::check_values(std::span<const Tensor> in) {
  const std::int64_t count = in[at.logits].shape()[1];
  for (const std::int64_t label : in[at.labels].span<std::int64_t>()) {
    if (label < 0 || label >= count)
      throw InvalidArgument(
          concat(name, ": a label is ", label, ", but must be below ", count, " and not negative"));
  }
}

}  // namespace anybit::ops
