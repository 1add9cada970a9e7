#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// As in bitsandbytes, `adam` is AdamW, and `lamb` and `lars` are `adam` and `momentum` meant to be
/// used with `max_unorm`.
enum class Optimizer : std::uint8_t {
  adam,
  ademamix,
  momentum,
  lion,
  rmsprop,
  adagrad,
  lamb,
  lars
};

std::string_view to_string(Optimizer optimizer);
Optimizer parse_optimizer(std::string_view name);

/// 8-bit state is quantized blockwise, in blocks of this many.
inline constexpr std::int64_t kStateBlock = 256;

namespace ops {

/// One step, in place: param ← param · (1 - lr · decay) - lr · u. docs/ops.md gives each
/// optimizer's u. The one output, f32[], is ‖u‖ if `max_unorm` is set and otherwise 0.
///
/// State is f32, or u8 with its absmax and codebook, and has as many elements as param. Adam, LAMB
/// and AdEMAMix also need state2. AdEMAMix has two averages in state1, one after the other, and
/// likewise in absmax1.
struct OptimizerStep {
  static constexpr std::string_view name = "optimizer_step";
  ANYBIT_INPUTS(grad, param, state1, state2, absmax1, absmax2, code1, code2);
  static constexpr std::array updates{at.param, at.state1, at.state2, at.absmax1, at.absmax2};
  static constexpr std::array inspects{at.code1, at.code2};

  Optimizer optimizer = Optimizer::adam;
  /// Counts from 1.
  std::int64_t step = 1;
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  /// AdEMAMix: the decay and the weight of the slow average.
  double beta3 = 0.9999;
  double alpha = 5;
  double eps = 1e-8;
  double weight_decay = 0;
  /// Multiplies the gradient.
  double gnorm_scale = 1;
  /// If positive, u is scaled down until ‖u‖ ≤ max_unorm · ‖param‖.
  double max_unorm = 0;
  /// ‖param‖, if the caller has it.
  std::optional<double> param_norm;
  /// Leaves an element and its state alone if its gradient is exactly zero.
  bool skip_zeros = false;
  ANYBIT_ATTRIBUTES(alpha, beta1, beta2, beta3, eps, gnorm_scale, lr, max_unorm, optimizer,
                    param_norm, skip_zeros, step, weight_decay);

  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);

  /// The optimizer whose formulas apply: never `lamb` or `lars`.
  Optimizer rule() const;
  bool has_state2() const { return rule() == Optimizer::adam || rule() == Optimizer::ademamix; }
  /// How many averages state1 holds.
  std::int64_t state1_parts() const { return optimizer == Optimizer::ademamix ? 2 : 1; }
  /// Whether weight decay shrinks the parameter, rather than being added to the gradient.
  bool decouples_decay() const { return has_state2() || optimizer == Optimizer::lion; }
  /// What u is multiplied by, given ‖u‖ and the ‖param‖ that was measured.
  double clip(double update_norm, double measured_param_norm) const;
};

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
