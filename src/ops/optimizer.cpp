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
  return parse_choice("optimizer", name,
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

OutputTypes OptimizerStep::infer(const Operands& in) const {
  if (step < 1) in.reject("step", concat(step), "1 or more");
  // Not refused if negative: schedules that end at zero overshoot it by a rounding error.
  if (!std::isfinite(lr)) in.reject("lr", concat(lr), "finite");
  for (const auto& [argument, value] : {std::pair{"beta1", beta1},
                                        {"beta2", beta2},
                                        {"beta3", beta3},
                                        {"alpha", alpha},
                                        {"eps", eps},
                                        {"weight_decay", weight_decay},
                                        {"gnorm_scale", gnorm_scale},
                                        {"max_unorm", max_unorm}}) {
    if (!std::isfinite(value) || value < 0)
      in.reject(argument, concat(value), "finite and not negative");
  }
  if (param_norm && *param_norm < 0) in.reject("param_norm", concat(*param_norm), "not negative");
  if (has_state2() && beta1 >= 1) in.reject("beta1", concat(beta1), "below 1");
  if (has_state2() && beta2 >= 1) in.reject("beta2", concat(beta2), "below 1");

  const Shape& param = in.floating(1).shape;
  in.expect(0, {in.floating(0).dtype, param});
  const DType state = in.of_dtype(2, {DType::f32, DType::u8}).dtype;
  const std::int64_t blocks = ceil_div(param.size(), kStateBlock);
  const auto expect_if = [&](bool needed, std::size_t index, DType dtype, std::int64_t size) {
    if (needed) return in.expect_flat(index, dtype, size);
    if (in.has(index))
      in.reject(index, concat("left out for ", to_string(optimizer), " with ", state, " state"));
  };
  const bool quantized = state == DType::u8;
  expect_if(true, 2, state, state1_parts() * param.size());
  expect_if(has_state2(), 3, state, param.size());
  expect_if(quantized, 4, DType::f32, state1_parts() * blocks);
  expect_if(quantized && has_state2(), 5, DType::f32, blocks);
  expect_if(quantized, 6, DType::f32, 256);
  expect_if(quantized && has_state2(), 7, DType::f32, 256);
  return TensorType{DType::f32, {}};
}

void OptimizerStep::check_values(std::span<const Tensor> in) {
  for (const std::size_t index : inspects) {
    if (in[index].defined()) check_codebook(name, inputs[index], in[index]);
  }
}

}  // namespace ops
}  // namespace anybit
