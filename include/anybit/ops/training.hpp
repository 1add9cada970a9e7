// What fine-tuning needs besides products: gradients, and the loss. `grad` is always the gradient
// of the forward op's output.
#pragma once

#include "anybit/ops/elementwise.hpp"
#include "anybit/ops/product.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// The gradient of `RmsNorm`'s x.
struct RmsNormBackward {
  static constexpr std::string_view name = "rms_norm_backward";
  ANYBIT_INPUTS(grad, x, weight);
  static constexpr std::array by_rows{at.grad, at.x};
  float eps = 1e-5F;
  ANYBIT_ATTRIBUTES(eps);
  OutputTypes infer(const Types& in) const;
};

/// activation(a) · b
struct Gate : Binary {
  static constexpr std::string_view name = "gate";
  Activation activation = Activation::silu;
  ANYBIT_ATTRIBUTES(activation);
};

/// The gradients of `Gate`'s a and b.
struct GateBackward {
  static constexpr std::string_view name = "gate_backward";
  ANYBIT_INPUTS(grad, a, b);
  ANYBIT_OUTPUTS(for_a, for_b);
  static constexpr std::array by_rows{at.grad, at.a, at.b};
  Activation activation = Activation::silu;
  ANYBIT_ATTRIBUTES(activation);
  static OutputTypes infer(const Types& in);
};

/// A LoRA branch, in f32. It gives narrow[rows, rank] = x[..., k] · a[rank, k]ᵀ, and adds
/// scale · narrow · b[n, rank]ᵀ to y[..., n].
struct LoraBranch {
  static constexpr std::string_view name = "lora_branch";
  ANYBIT_INPUTS(x, a, b, y);
  static constexpr std::array updates{at.y};
  float scale = 1;
  ANYBIT_ATTRIBUTES(scale);
  static OutputTypes infer(const Types& in);
};

/// The gradients of `LoraBranch`'s a and b. That of x is added to `for_x`, if that is given.
struct LoraBranchBackward {
  static constexpr std::string_view name = "lora_branch_backward";
  ANYBIT_INPUTS(grad, x, a, b, narrow, for_x);
  ANYBIT_OUTPUTS(for_a, for_b);
  static constexpr std::array updates{at.for_x};
  float scale = 1;
  ANYBIT_ATTRIBUTES(scale);
  static OutputTypes infer(const Types& in);
};

/// logits[rows, n] and i64 labels[rows] → f32[rows]: each row's loss, -log softmax(z)[label].
/// z is the logits, or with a `cap`, `SoftCap` of them. The logits become that loss's gradient.
struct CrossEntropy {
  static constexpr std::string_view name = "cross_entropy";
  ANYBIT_INPUTS(logits, labels);
  static constexpr std::array updates{at.logits};
  static constexpr std::array inspects{at.labels};
  /// 0 for none.
  float cap = 0;
  ANYBIT_ATTRIBUTES(cap);
  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);
};

}  // namespace anybit::ops
#pragma GCC visibility pop
