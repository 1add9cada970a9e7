#include "anybit/ops/recurrent.hpp"

#include "core/text.hpp"

namespace anybit::ops {
namespace {

void expect_cell_numbers(const auto& in, std::int64_t rows) {
  in.from.expect({DType::i32, {rows}});
  in.to.expect(in.from.type());
}

template <class Op>
void check_cell_numbers(std::span<const Tensor> in) {
  const std::int64_t count = in[Op::at.cells].shape()[0];
  for (const auto& [input, least] : {std::pair{Op::at.from, -1}, {Op::at.to, 0}}) {
    for (const std::int32_t cell : in[input].template span<std::int32_t>()) {
      if (cell < least || cell >= count) {
        throw InvalidArgument(concat(Op::name, ": ", Op::inputs[input], " holds ", cell,
                                     ", but there are ", count, " cells"));
      }
    }
  }
}

}  // namespace

OutputTypes CausalConv::infer(const Types& in) {
  const Shape& x = in.x.of_dtype({DType::f32}).of_rank(2, 2).shape();
  const Shape& cells = in.cells.of_rank(3, 3).shape();
  in.cells.expect({DType::f32, {cells[0], cells[1], x[1]}});
  in.weight.expect({DType::f32, {cells[1] + 1, x[1]}});
  expect_cell_numbers(in, x[0]);
  return in.x.type();
}

OutputTypes DeltaRule::infer(const Types& in) const {
  const Shape& cells = in.cells.of_dtype({DType::f32}).of_rank(4, 4).shape();
  const std::int64_t heads = cells[1];
  if (key_heads < 1 || key_heads > heads || heads % key_heads != 0)
    reject("key_heads", concat(key_heads), concat("a divisor of the ", heads, " heads"));
  const std::int64_t rows = in.qkv.of_rank(2, 2).shape()[0];
  in.qkv.expect({DType::f32, {rows, 2 * key_heads * cells[2] + heads * cells[3]}});
  in.a.expect({DType::f32, {rows, heads}});
  in.b.expect(in.a.type());
  in.log_rates.expect({DType::f32, {heads}});
  in.bias.expect(in.log_rates.type());
  expect_cell_numbers(in, rows);
  return TensorType{DType::f32, {rows, heads * cells[3]}};
}

OutputTypes SelectiveScan::infer(const Types& in) const {
  const Shape& cells = in.cells.of_dtype({DType::f32}).of_rank(4, 4).shape();
  const std::int64_t heads = cells[1];
  if (groups < 1 || groups > heads || heads % groups != 0)
    reject("groups", concat(groups), concat("a divisor of the ", heads, " heads"));
  const std::int64_t rows = in.xbc.of_rank(2, 2).shape()[0];
  in.xbc.expect({DType::f32, {rows, heads * cells[3] + 2 * groups * cells[2]}});
  in.steps.expect({DType::f32, {rows, heads}});
  for (const Operand& by_head : {in.log_rates, in.bias, in.skips})
    by_head.expect({DType::f32, {heads}});
  expect_cell_numbers(in, rows);
  return TensorType{DType::f32, {rows, heads * cells[3]}};
}

void SelectiveScan::check_values(std::span<const Tensor> in) {
  check_cell_numbers<SelectiveScan>(in);
}
void CausalConv::check_values(std::span<const Tensor> in) { check_cell_numbers<CausalConv>(in); }
void DeltaRule::check_values(std::span<const Tensor> in) { check_cell_numbers<DeltaRule>(in); }

}  // namespace anybit::ops
