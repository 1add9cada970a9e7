// Optimizer steps as free functions over Tensor. docs/ops.md has the formulas.
#pragma once

#include "anybit/core/tensor.hpp"
#include "anybit/ops/optimizer.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// One parameter's state, laid out as in bitsandbytes. What an optimizer lacks is undefined. These
/// tensors and the step number are all that there is to save.
struct OptimizerState {
  Tensor state1;
  Tensor state2;
  /// With 8-bit state only.
  Tensor absmax1;
  Tensor absmax2;
  Tensor code1;
  Tensor code2;
};

/// The state before the first step. `bits` is 32 or 8.
OptimizerState make_optimizer_state(Optimizer optimizer, const Shape& param, int bits = 32);

/// Updates `param` and `state` in place. Returns the norm of the update if `max_unorm` is set.
float optimizer_step(const ops::OptimizerStep& step, const Tensor& grad, const Tensor& param,
                     const OptimizerState& state);

}  // namespace anybit
#pragma GCC visibility pop
