// A mixture of experts: each row goes through a few of many small networks, which a router picks.
//
//   scores ─ choose_experts ─┬─ experts ─ routed_matmul ... routed_matmul ─ mix_experts ─
//                            └─ weights ────────────────────────────────────────┘
//
// A row has a *slot* for each expert that it goes through.
#pragma once

#include <functional>

#include "anybit/ops/product.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// scores[t, all] → experts i32[t, slots] and their weights[t, slots], in f32. The best come first,
/// and of equals the earlier; a NaN is better than any number. A weight is the softmax of its
/// score, or else its element of shares[t, all]; times factors[expert] if those are given.
struct ChooseExperts {
  static constexpr std::string_view name = "choose_experts";
  ANYBIT_INPUTS(scores, factors, shares);
  ANYBIT_OUTPUTS(experts, weights);
  static constexpr std::array by_rows{at.scores, at.shares};
  static constexpr std::int64_t kMostGroups = 64;
  std::int64_t slots = 1;
  /// The softmax is over the chosen scores, and not over all. Shares are divided by the sum of the
  /// chosen ones and `eps`.
  bool renormalize = true;
  float eps = 0;
  /// If positive, the experts form so many groups of neighbours, which are ranked by the sum of
  /// their two best scores. All but those of the `best_groups` then count as having -infinity.
  std::int64_t groups = 0;
  std::int64_t best_groups = 0;
  ANYBIT_ATTRIBUTES(slots, renormalize, eps, groups, best_groups);
  static constexpr std::array<std::string_view, 2> additions{"shares", "groups"};
  OutputTypes infer(const Types& in) const;

  static bool is_better(float score, float other) {
    return score > other || (score != score && other == other);
  }
};

/// For each slot of experts[t, slots], x · Wᵀ + bias with that expert's matrix → f32[t, slots, n].
/// x is f32[t, k], or [t, slots, k] if each slot has its own. The matrices of `count` experts, from
/// number `first` on, are stacked into one of `shape` [count · n, k], and their biases likewise. A
/// slot with any other number gets zeros.
struct RoutedMatmul {
  static constexpr std::string_view name = "routed_matmul";
  template <class T>
  struct Inputs {
    T x, experts, bias;
    MatrixInputs<T> matrix;
  };
  ANYBIT_INPUT_NAMES(
      "x, experts, bias, codes, scales, nested_scales, nested_code, nested_offset, offsets");
  static constexpr std::array by_rows{at.x, at.experts};

  WeightFormat format;
  Shape shape;
  Precision precision = Precision::exact;
  std::int64_t first = 0;
  std::int64_t count = 1;
  /// If positive, the matrix is no input. `read_expert(i)` then gives the tensors of the stack's
  /// expert number i, on any thread, and a backend keeps at most so many experts in memory.
  std::int64_t resident = 0;
  /// x[t, slots, n] · W → [t, slots, k] instead, without a bias. Unless the precision is `exact`,
  /// the weights may be rounded as with `rounds_floats`.
  bool backward = false;
  ANYBIT_ATTRIBUTES(format, shape, precision, first, count, resident, backward);
  static constexpr std::array<std::string_view, 2> additions{"resident", "backward"};
  std::function<MatrixInputs<Tensor>(std::int64_t)> read_expert = {};

  OutputTypes infer(const Types& in) const;
  /// The rows of one expert's matrix, the columns of x, and those of the output.
  std::int64_t rows() const { return shape[0] / count; }
  std::int64_t depth() const { return backward ? rows() : shape[1]; }
  std::int64_t width() const { return backward ? shape[1] : rows(); }
  bool has(std::int64_t expert) const { return expert >= first && expert < first + count; }
};

/// Σₛ weights[t, s] · y[t, s, n] → [t, n], in f32.
struct MixExperts {
  static constexpr std::string_view name = "mix_experts";
  ANYBIT_INPUTS(y, weights);
  static constexpr std::array by_rows{at.y, at.weights};
  static OutputTypes infer(const Types& in);
};

}  // namespace anybit::ops
#pragma GCC visibility pop
