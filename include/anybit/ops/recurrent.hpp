// Layers that keep a state of fixed size, in place of every token's keys and values. All is f32.
//
// States lie in the *cells* of one tensor. The rows are taken in order: row i reads the state in
// cell from[i], or zeros if that is -1, and leaves its own in cell to[i]. So the rows of a sequence
// follow each other through one cell, and where they move on to another, the first keeps the state
// of that moment. A row's arithmetic is the same however the rows are cut into calls.
#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// Each column of x[t, n] through a filter of its own, weight[taps, n], whose last tap is for the
/// row itself. The state is the rows before it, the oldest first: cells[count, taps - 1, n].
struct CausalConv {
  static constexpr std::string_view name = "causal_conv";
  ANYBIT_INPUTS(x, weight, cells, from, to);
  static constexpr std::array by_rows{at.x, at.from, at.to};
  static constexpr std::array updates{at.cells};
  static constexpr std::array inspects{at.from, at.to};
  static OutputTypes infer(const Types& in);
  static void check_values(std::span<const Tensor> in);
};

/// The gated delta rule (Yang et al., 2024). A state is cells[count, heads, key_size, value_size].
/// A row of qkv has `key_heads` queries, as many keys, and then `heads` values; head h has query
/// and key h / (heads / key_heads). With q and k scaled to length 1, and a, b[t, heads]:
///
///   S = S · exp(-exp(log_rates[h]) · softplus(a + bias[h]))
///   S = S + k ⊗ (v - k · S) · sigmoid(b)
///   out = q · S / √key_size                  → [t, heads · value_size]
struct DeltaRule {
  static constexpr std::string_view name = "delta_rule";
  ANYBIT_INPUTS(qkv, a, b, log_rates, bias, cells, from, to);
  static constexpr std::array by_rows{at.qkv, at.a, at.b, at.from, at.to};
  static constexpr std::array updates{at.cells};
  static constexpr std::array inspects{at.from, at.to};
  /// Added to the square of a length.
  static constexpr double kEps = 1e-6;
  std::int64_t key_heads = 1;
  ANYBIT_ATTRIBUTES(key_heads);
  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);

  /// Where a head's parts are in a row of qkv.
  struct Columns {
    std::int64_t q, k, v;
  };
  Columns columns_of(std::int64_t head, const Shape& cells) const {
    const std::int64_t q = head / (cells[1] / key_heads) * cells[2];
    return {q, key_heads * cells[2] + q, 2 * key_heads * cells[2] + head * cells[3]};
  }
};

/// Mamba-2's layer (Dao and Gu, 2024). A state is cells[count, heads, state_size, head_size]. A row
/// of xbc has the x of each head, then `groups` vectors B and as many C; head h has those of group
/// h / (heads / groups). With steps[t, heads]:
///
///   Δ = softplus(step + bias[h])
///   S = S · exp(-exp(log_rates[h]) · Δ) + B ⊗ x · Δ
///   out = C · S + skips[h] · x               → [t, heads · head_size]
struct SelectiveScan {
  static constexpr std::string_view name = "selective_scan";
  ANYBIT_INPUTS(xbc, steps, log_rates, bias, skips, cells, from, to);
  static constexpr std::array by_rows{at.xbc, at.steps, at.from, at.to};
  static constexpr std::array updates{at.cells};
  static constexpr std::array inspects{at.from, at.to};
  std::int64_t groups = 1;
  ANYBIT_ATTRIBUTES(groups);
  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);

  /// Where a head's parts are in a row of xbc.
  struct Columns {
    std::int64_t x, b, c;
  };
  Columns columns_of(std::int64_t head, const Shape& cells) const {
    const std::int64_t b = cells[1] * cells[3] + head / (cells[1] / groups) * cells[2];
    return {head * cells[3], b, b + groups * cells[2]};
  }
};

}  // namespace anybit::ops
#pragma GCC visibility pop
