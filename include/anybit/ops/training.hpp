// What fine-tuning needs besides products: gradients, and the loss. `grad` is always the gradient
// of the forward op's output.
#pragma once

#include <vector>

#include "anybit/ops/attention.hpp"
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

/// The gradients of `AddLora` with a `single` adapter. If `so_far` is given, that is added to the
/// gradient of x.
struct AddLoraBackward {
  static constexpr std::string_view name = "add_lora_backward";
  ANYBIT_INPUTS(grad, x, a, b, so_far);
  ANYBIT_OUTPUTS(for_x, for_a, for_b);
  static OutputTypes infer(const Types& in);
};

/// The ops below take whole sequences, one after the other. This gives the row at which each one
/// begins, and then the number of rows: one begins at row 0, and where `marks` holds `mark`.
std::vector<std::int64_t> sequence_starts(const Tensor& marks, std::int32_t mark);

/// The gradients of `PagedAttention`, in f32, for keys and values that are not rounded. A sequence
/// begins where `positions` is 0. Heads that share a key and a value each get a gradient of their
/// own for it: for_k is as wide as q, and for_v as `grad`.
struct AttentionBackward {
  static constexpr std::string_view name = "attention_backward";
  ANYBIT_INPUTS(grad, q, k, v, positions, sinks, chosen);
  ANYBIT_OUTPUTS(for_q, for_k, for_v);
  std::int64_t heads = 1;
  float scale = 1;
  std::int64_t window = 0;
  float cap = 0;
  ANYBIT_ATTRIBUTES(heads, scale, window, cap);
  OutputTypes infer(const Types& in) const;

  /// The oldest place that a query sees.
  std::int64_t first_visible(std::int64_t place) const {
    return PagedAttention{.window = window}.first_visible(place);
  }
  static bool is_chosen(const Tensor& chosen, std::int64_t row, std::int64_t place) {
    if (!chosen.defined()) return true;
    const std::int32_t* words = chosen.data<std::int32_t>() + row * chosen.shape()[1];
    return (words[place / kPageTokens] >> place % kPageTokens & 1) != 0;
  }
};

/// The gradient of `CausalConv`'s x. Here and below, a sequence begins where `from` is -1.
struct CausalConvBackward {
  static constexpr std::string_view name = "causal_conv_backward";
  ANYBIT_INPUTS(grad, weight, from);
  static OutputTypes infer(const Types& in);
};

/// The gradients of `DeltaRule`, whose cells have the shape `cell` but for their count. Each head
/// gets its own for a query and a key, so for_qkv is laid out as if `key_heads` were all heads.
struct DeltaRuleBackward {
  static constexpr std::string_view name = "delta_rule_backward";
  ANYBIT_INPUTS(grad, qkv, a, b, log_rates, bias, from);
  ANYBIT_OUTPUTS(for_qkv, for_a, for_b);
  std::int64_t key_heads = 1;
  Shape cell;
  ANYBIT_ATTRIBUTES(key_heads, cell);
  OutputTypes infer(const Types& in) const;
};

/// The same for `SelectiveScan`, where each head gets its own for B and C.
struct SelectiveScanBackward {
  static constexpr std::string_view name = "selective_scan_backward";
  ANYBIT_INPUTS(grad, xbc, steps, log_rates, bias, skips, from);
  ANYBIT_OUTPUTS(for_xbc, for_steps);
  std::int64_t groups = 1;
  Shape cell;
  ANYBIT_ATTRIBUTES(groups, cell);
  OutputTypes infer(const Types& in) const;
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
