#include "anybit/ops/training.hpp"

#include <cmath>

#include "anybit/ops/dense.hpp"
#include "anybit/ops/normalization.hpp"
#include "anybit/ops/recurrent.hpp"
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

OutputTypes AddLoraBackward::infer(const Types& in) {
  AddLora{.single = true}.infer({in.grad, in.x, {"adapters", nullptr}, in.a, in.b});
  in.so_far.expect_if_given(in.x.type());
  return {in.x.type(), in.a.type(), in.b.type()};
}

std::vector<std::int64_t> sequence_starts(const Tensor& marks, std::int32_t mark) {
  std::vector<std::int64_t> starts;
  for (std::int64_t row = 0; row <= marks.size(); ++row) {
    if (row == 0 || row == marks.size() || index_at(marks, row) == mark) starts.push_back(row);
  }
  return starts;
}

OutputTypes AttentionBackward::infer(const Types& in) const {
  const Shape& q = in.q.of_dtype({DType::f32}).of_rank(2, 2).shape();
  if (heads < 1 || q[1] < heads || q[1] % heads != 0)
    reject("heads", concat(heads), concat("a divisor of the width, ", q[1]));
  if (window < 0) reject("window", concat(window), "positive, or 0 for none");
  if (!(cap >= 0 && std::isfinite(cap))) reject("cap", concat(cap), "positive, or 0 for none");
  const std::int64_t kv_heads = in.k.of_rank(2, 2).shape()[1] / (q[1] / heads);
  if (kv_heads == 0 || heads % kv_heads != 0) in.k.reject("as wide as a divisor of the heads");
  const std::int64_t value_size = in.v.of_rank(2, 2).shape()[1] / kv_heads;
  in.k.expect({DType::f32, {q[0], kv_heads * (q[1] / heads)}});
  in.v.expect({DType::f32, {q[0], kv_heads * value_size}});
  in.grad.expect({DType::f32, {q[0], heads * value_size}});
  in.positions.expect({DType::i32, {q[0]}});
  in.sinks.expect_if_given({DType::f32, {heads}});
  if (in.chosen.given()) {
    const std::int64_t pages = in.chosen.of_rank(2, 2).shape()[1];
    in.chosen.expect({DType::i32, {q[0], std::max(pages, KvLayout::pages_for(q[0]))}});
  }
  return {in.q.type(), in.q.type(), in.grad.type()};
}

OutputTypes CausalConvBackward::infer(const Types& in) {
  const Shape& grad = in.grad.of_dtype({DType::f32}).of_rank(2, 2).shape();
  in.weight.expect({DType::f32, {in.weight.of_rank(2, 2).shape()[0], grad[1]}});
  in.from.expect({DType::i32, {grad[0]}});
  return in.grad.type();
}

namespace {

/// The input of a recurrent layer, if each head had a query and a key of its own.
TensorType for_each_head(const Operand& input, const Shape& cell) {
  return {DType::f32, input.shape().with_columns(cell[1] * (2 * cell[2] + cell[3]))};
}

}  // namespace

OutputTypes DeltaRuleBackward::infer(const Types& in) const {
  const TensorType cells{DType::f32, cell};
  in.grad.expect(DeltaRule{key_heads}.infer(
      {in.qkv, in.a, in.b, in.log_rates, in.bias, {"cell", &cells}, in.from, in.from})[0]);
  return {for_each_head(in.qkv, cell), in.a.type(), in.b.type()};
}

OutputTypes SelectiveScanBackward::infer(const Types& in) const {
  const TensorType cells{DType::f32, cell};
  in.grad.expect(SelectiveScan{groups}.infer(
      {in.xbc, in.steps, in.log_rates, in.bias, in.skips, {"cell", &cells}, in.from, in.from})[0]);
  return {for_each_head(in.xbc, cell), in.steps.type()};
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
