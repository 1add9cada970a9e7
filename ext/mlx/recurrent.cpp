// The ops of anybit/ops/recurrent.hpp, which keep their states in cells.
#include <cmath>

#include "arithmetic.hpp"

namespace anybit::ext::mlx {
namespace {

/// What some rows give, and the state after them.
struct Advanced {
  mx::array out, state;
};

/// Cuts the rows into runs that follow each other through one cell, and calls
/// `advance(state, first, last)` for each. Only the cells that the rows name are viewed.
template <class Advance>
void through_cells(Node n, const Advance& advance) {
  const std::vector<int> from = integers(n.in("from"));
  const std::vector<int> to = integers(n.in("to"));
  const auto cell = [&](int number) { return part(n.in("cells"), number, number + 1); };
  std::vector<mx::array> parts;
  for (std::size_t first = 0, last = 0; first < to.size(); first = last) {
    last = first + 1;
    while (last < to.size() && from[last] == to[first] && to[last] == to[first]) ++last;
    const mx::array before =
        from[first] < 0 ? mx::zeros(shape_of(cell(0))) : view(cell(from[first]));
    const Advanced after =
        advance(mx::squeeze(before, 0), static_cast<int>(first), static_cast<int>(last));
    parts.push_back(after.out);
    // A whole cell is written, so its buffer keeps the old state until `parts` are evaluated too.
    if (after.state.size() != 0) write(cell(to[first]), after.state);
  }
  write(n.out(), mx::concatenate(parts, 0));
}

void causal_conv(Node n) {
  const mx::array x = view(n.in("x"));
  const mx::array weight = view(n.in("weight"));
  through_cells(n, [&](const mx::array& state, int first, int last) {
    const int count = last - first;
    const mx::array history = mx::concatenate({state, range(x, 0, first, last)}, 0);
    const auto term = [&](int tap) {
      return range(history, 0, tap, tap + count) * range(weight, 0, tap, tap + 1);
    };
    mx::array sum = term(0);
    for (int tap = 1; tap < weight.shape(0); ++tap) sum = sum + term(tap);
    return Advanced{sum, range(history, 0, count, history.shape(0))};
  });
}

mx::array unit_length(const mx::array& x) {
  constexpr float kEps = 1e-6F;
  return x / mx::sqrt(sum_in_runs(x * x) + kEps);
}

void delta_rule(Node n) {
  const mx::Shape cells = shape_of(part(n.in("cells"), 0, 1));
  const int key_heads = narrow(n.integer("key_heads"));
  const int key_size = cells[2];
  const mx::array qkv = view(n.in("qkv"));
  const auto heads_at = [&](int column, int heads, int head_size) {
    return mx::unflatten(range(qkv, 1, column, column + heads * head_size), 1, {heads, head_size});
  };
  const mx::array q = unit_length(heads_at(0, key_heads, key_size));
  const mx::array k = unit_length(heads_at(key_heads * key_size, key_heads, key_size));
  const mx::array v = heads_at(2 * key_heads * key_size, cells[1], cells[3]);
  const mx::array softplus = mx::logaddexp(view(n.in("a")) + view(n.in("bias")), mx::array(0.0F));
  const mx::array decay = mx::exp(-mx::exp(view(n.in("log_rates"))) * softplus);
  const mx::array beta = mx::sigmoid(view(n.in("b")));

  through_cells(n, [&](const mx::array& state, int first, int last) {
    const auto own = [&](const mx::array& x) {
      return mx::expand_dims(range(x, 0, first, last), 0);
    };
    // MLX's state is [batch, heads, value_size, key_size].
    const std::vector<mx::array> results =
        mx::fast::gated_delta_update(own(q), own(k), own(v), own(decay), own(beta),
                                     mx::expand_dims(mx::swapaxes(state, 1, 2), 0));
    return Advanced{mx::squeeze(results[0], 0) / std::sqrt(static_cast<float>(key_size)),
                    mx::swapaxes(results[1], 2, 3)};
  });
}

}  // namespace

void add_recurrent_ops(Kernels& table) {
  table.insert({{"causal_conv", causal_conv}, {"delta_rule", delta_rule}});
}

}  // namespace anybit::ext::mlx
