// Ops in which each row picks its own weights: a mixture's experts, and LoRA adapters.
#include "arithmetic.hpp"
#include "quantized_product.hpp"

namespace anybit::ext::mlx {
namespace {

/// A matrix with a row of `width` for each of `choices`. For each number in [first, first + count)
/// that is chosen, `compute(number - first, slots)` is called once, with the i32 places of those
/// choices, and gives their rows. The rows of any other number are zeros.
///
/// The choices are read on the host, so that weights which nobody chose are never touched.
template <class Compute>
mx::array by_choice(const Tensor& choices, std::int64_t first, std::int64_t count,
                    std::int64_t width, const Compute& compute) {
  std::map<std::int64_t, std::vector<int>> slots_of;
  for (int slot = 0; const int number : integers(choices)) {
    if (number >= first && number < first + count) slots_of[number - first].push_back(slot);
    ++slot;
  }
  std::vector<mx::array> parts{mx::zeros({1, narrow(width)})};
  std::vector<int> row_of_slot(static_cast<std::size_t>(size(choices)), 0);
  for (int row = 1; const auto& [index, slots] : slots_of) {
    parts.push_back(compute(index, indices(slots)));
    for (const int slot : slots) row_of_slot[static_cast<std::size_t>(slot)] = row++;
  }
  return mx::take(mx::concatenate(parts, 0), indices(row_of_slot), 0);
}

void add_lora(Node n) {
  const mx::array x = view(n.in("x"));
  const auto change = [&](std::int64_t adapter, const mx::array& slots) {
    const auto transposed = [&](const char* name) {
      return mx::transpose(mx::squeeze(view(part(n.in(name), adapter, adapter + 1)), 0));
    };
    return mx::matmul(mx::matmul(mx::take(x, slots, 0), transposed("a")), transposed("b"));
  };
  const mx::array changes =
      by_choice(n.in("adapters"), 1, n.in("a").shape[0], columns(n.out()), change);
  write(n.out(), view(n.in("y")) + changes);
}

void routed_matmul(Node n) {
  QuantizedProduct times(StoredMatrix::of(n));
  const std::int64_t width = columns(n.out());
  const mx::array x = matrix(n.in("x"));
  const mx::array slots_per_row(narrow(rows(n.out()) / x.shape(0)));
  const Tensor& bias = n.in("bias");
  const auto of_expert = [&](std::int64_t expert, const mx::array& slots) {
    const std::int64_t first = expert * width;
    const mx::array own = mx::take(x, mx::floor_divide(slots, slots_per_row), 0);
    const mx::array y = times.forward(own, first, first + width);
    return given(bias) ? plus_bias(y, part(bias, first, first + width)) : y;
  };
  write(n.out(),
        by_choice(n.in("experts"), n.integer("first"), n.integer("count"), width, of_expert));
}

void choose_experts(Node n) {
  const mx::array scores = view(n.in("scores"));
  // MLX's sort is stable, ascends and puts NaN last. So the scores go in backwards, and the ranking
  // is read from its end: then NaN is the best, and of equals the earlier comes first.
  const mx::array backwards = mx::arange(scores.shape(1) - 1, -1, -1);
  const mx::array ranking = mx::argsort(mx::take(scores, backwards, 1), 1);
  const mx::array experts =
      mx::take(backwards, mx::take(ranking, range(backwards, 0, 0, n.integer("slots")), 1));

  const mx::array chosen = mx::take_along_axis(scores, experts, 1);
  const mx::array best = range(chosen, 1, 0, 1);
  mx::array weights = exp_of_negative(chosen - best);
  weights = weights / sum_in_runs(n.flag("renormalize") ? weights : exp_of_negative(scores - best));
  if (given(n.in("factors"))) weights = weights * mx::take(view(n.in("factors")), experts);
  write(n.out("experts"), experts);
  write(n.out("weights"), weights);
}

void mix_experts(Node n) {
  write(n.out(), mx::sum(view(n.in("y")) * mx::expand_dims(view(n.in("weights")), 2), 1));
}

}  // namespace

void add_routing_ops(Kernels& table) {
  table.insert({{"add_lora", add_lora},
                {"choose_experts", choose_experts},
                {"routed_matmul", routed_matmul},
                {"mix_experts", mix_experts}});
}

}  // namespace anybit::ext::mlx
