#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

/// `parts` runs of state as they might be in mid-training: the state, its absmax and its codebook.
std::array<Tensor, 3> make_state(Cases& cases, std::int64_t parts, std::int64_t size, bool squares,
                                 bool quantized) {
  const Tensor floats = cases.normal(DType::f32, {parts, size});
  for (float& value : floats.span<float>()) value = squares ? value * value + 0.1F : value;
  if (!quantized) return {floats};
  const Tensor code = dynamic_codebook(!squares);
  const Tensor codes = Tensor::empty(DType::u8, floats.shape());
  const Tensor absmax = Tensor::empty(DType::f32, {parts, ceil_div(size, kStateBlock)});
  for (std::int64_t part = 0; part < parts; ++part) {
    const auto stored =
        cases.compute(ops::QuantizeBlockwise{kStateBlock}, {floats.slice(part, 1), code});
    std::copy_n(stored[0].raw(), stored[0].bytes(), codes.slice(part, 1).raw());
    std::copy_n(stored[1].raw(), stored[1].bytes(), absmax.slice(part, 1).raw());
  }
  return {codes, absmax, code};
}

Case step_case(Cases& cases, Optimizer optimizer, std::int64_t size, bool quantized) {
  const ops::OptimizerStep op{.optimizer = optimizer,
                              .step = cases.pick(std::array{1, 2, 50}),
                              .lr = 0.1,
                              .beta2 = 0.99,
                              .weight_decay = cases.coin() ? 0.5 : 0,
                              .gnorm_scale = cases.coin() ? 0.7 : 1,
                              .max_unorm = cases.coin() ? 0.3 : 0,
                              .param_norm = cases.coin() ? std::optional(3.0) : std::nullopt,
                              .skip_zeros = cases.coin()};
  const Tensor grad = cases.normal(cases.pick(kFloatTypes), {size});
  for (std::int64_t i = 2; i < size; i += 5) store(grad, i, 0);
  const bool squares = optimizer == Optimizer::rmsprop || optimizer == Optimizer::adagrad;
  const auto first = make_state(cases, op.state1_parts(), size, squares, quantized);
  const auto second =
      op.has_state2() ? make_state(cases, 1, size, true, quantized) : std::array<Tensor, 3>();
  // Results 2 and 3 are the state. Right at a midpoint, its last bit decides between two codes.
  const Slack slack = [=](std::size_t result, std::int64_t, double expected) {
    const bool is_code = quantized && (result == 2 || (result == 3 && op.has_state2()));
    return is_code ? 1 : 16 * kEpsilon * (std::fabs(expected) + 1);
  };
  return {op,
          {grad, cases.normal(cases.pick(kFloatTypes), {size}), first[0], second[0], first[1],
           second[1], first[2], second[2]},
          slack};
}

}  // namespace

void add_optimizer_cases(Cases& cases) {
  using enum Optimizer;
  for (const Optimizer optimizer : {adam, ademamix, momentum, lion, rmsprop, adagrad, lamb, lars}) {
    for (const bool quantized : {false, true}) {
      for (const std::int64_t size : {0, 1, 7, 256, 300, 1029})
        cases.add(step_case(cases, optimizer, size, quantized));
      // A NaN and an infinity must show in their own elements, and in no others.
      const Case poisoned = step_case(cases, optimizer, 300, quantized);
      store(poisoned.inputs[ops::OptimizerStep::at.grad], 3, NAN);
      store(poisoned.inputs[ops::OptimizerStep::at.grad], 260, HUGE_VAL);
      cases.add(poisoned);
    }
  }
  for (const bool quantized : {false, true}) cases.add(step_case(cases, lamb, 20001, quantized));
  // The step that accelerators have first: 8-bit Adam in one pass.
  for (const std::int64_t size : {1, 255, 256, 300, 20001}) {
    Case plain = step_case(cases, adam, size, true);
    std::get<ops::OptimizerStep>(plain.op).max_unorm = 0;
    if (size == 300) store(plain.inputs[ops::OptimizerStep::at.grad], 3, NAN);
    if (size == 300) store(plain.inputs[ops::OptimizerStep::at.grad], 260, HUGE_VAL);
    cases.add(plain);
  }
}

}  // namespace anybit::conformance
