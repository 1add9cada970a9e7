#include "anybit/ops/optimizer.hpp"

#include <cmath>

#include "anybit/ops/blockwise.hpp"
#include "core/text.hpp"

namespace anybit {

std::string_view to_string(Optimizer optimizer) {
  constexpr std::array kNames{"adam",    "ademamix", "momentum", "lion",
                              "rmsprop", "adagrad",  "lamb",     "lars"};
  return kNames.at(static_cast<std::size_t>(optimizer));
}

Optimizer parse_optimizer(std::string_view name) {
  using enum Optimizer;
  if (equal_ignoring_case(name, "adamw")) return adam;
  return parse_choice<Optimizer>("optimizer", name,
                                 {adam, ademamix, momentum, lion, rmsprop, adagrad, lamb, lars});
}

namespace ops {

Optimizer OptimizerStep::rule() const {
  if (optimizer == Optimizer::lamb) return Optimizer::adam;
  return optimizer == Optimizer::lars ? Optimizer::momentum : optimizer;
}

double OptimizerStep::clip(double update_norm, double measured_param_norm) const {
  const double limit = max_unorm * param_norm.value_or(measured_param_norm);
  // A NaN gradient spoils its own element, and must not spread to the others through the norm.
  return max_unorm > 0 && std::isfinite(update_norm) && update_norm > limit ? limit / update_norm
                                                                            : 1;
}

OutputTypes OptimizerStep::infer(const Types& in) const {
  if (step < 1) reject("step", concat(step), "1 or more");
  // Not refused if negative: schedules that end at zero overshoot it by a rounding error.
  if (!std::isfinite(lr)) reject("lr", concat(lr), "finite");
  for (const auto& [argument, value] : {std::pair{"beta1", beta1},
                                        {"beta2", beta2},
                                        {"beta3", beta3},
                                        {"alpha", alpha},
                                        {"eps", eps},
                                        {"weight_decay", weight_decay},
                                        {"gnorm_scale", gnorm_scale},
                                        {"max_unorm", max_unorm}}) {
    if (!std::isfinite(value) || value < 0)
      reject(argument, concat(value), "finite and not negative");
  }
  if (param_norm && *param_norm < 0) reject("param_norm", concat(*param_norm), "not negative");
  if (has_state2() && beta1 >= 1) reject("beta1", concat(beta1), "below 1");
  if (has_state2() && beta2 >= 1) reject("beta2", concat(beta2), "below 1");

  const Shape& param = in.param.floating().shape();
  in.grad.expect({in.grad.floating().dtype(), param});
  const DType state = in.state1.of_dtype({DType::f32, DType::u8}).dtype();
  const std::int64_t blocks = ceil_div(param.size(), kStateBlock);
  const auto expect_if = [&](bool needed, const Operand& input, DType dtype, std::int64_t size) {
    if (needed) return input.expect_flat(dtype, size);
    if (input.given())
      input.reject(concat("left out for ", to_string(optimizer), " with ", state, " state"));
  };
  const bool quantized = state == DType::u8;
  expect_if(true, in.state1, state, state1_parts() * param.size());
  expect_if(has_state2(), in.state2, state, param.size());
  expect_if(quantized, in.absmax1, DType::f32, state1_parts() * blocks);
  expect_if(quantized && has_state2(), in.absmax2, DType::f32, blocks);
  expect_if(quantized, in.code1, DType::f32, 256);
  expect_if(quantized && has_state2(), in.code2, DType::f32, 256);
  return TensorType{DType::f32, {}};
}

void OptimizerStep::check_values(std::span<const Tensor> in) {
  for (const std::size_t index : inspects) {
    if (in[index].defined()) check_codebook(name, inputs[index], in[index]);
  }
}

}  // namespace ops
}  // namespace anybit
