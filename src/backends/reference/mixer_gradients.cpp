// The gradients of the ops through which a token sees others.
#include <algorithm>
#include <cmath>
#include <valarray>
#include <vector>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

using Vector = std::valarray<double>;
using Vectors = std::vector<Vector>;

/// `count` elements of a row.
Vector read(const Tensor& x, std::int64_t row, std::int64_t first, std::int64_t count) {
  Vector part(static_cast<std::size_t>(count));
  for (std::int64_t i = row * x.shape()[1] + first; double& element : part) element = load(x, i++);
  return part;
}

void write(const Vector& part, const Tensor& x, std::int64_t row, std::int64_t first) {
  for (std::int64_t i = row * x.shape()[1] + first; const double element : part)
    store(x, i++, element);
}

double dot_of(const Vector& a, const Vector& b) { return a.size() == 0 ? 0 : (a * b).sum(); }
double logistic(double x) { return 1 / (1 + std::exp(-x)); }

/// Calls `visit(head, first row, end)` for each head of each sequence.
void for_each_head(const std::vector<std::int64_t>& starts, std::int64_t heads, const auto& visit) {
  for (std::size_t i = 0; i + 1 < starts.size(); ++i) {
    for (std::int64_t head = 0; head < heads; ++head) visit(head, starts[i], starts[i + 1]);
  }
}

/// A row of both recurrent layers, for one head. With a row of S for each element of k:
///
///   S = S · decay;   S = S + k ⊗ (v - corrects · k · S) · beta;   out = q · S
struct Recurrence {
  Vector q, k, v;
  double decay, beta;
};

/// Gives the gradients of a sequence's rows, from those of their outputs.
std::vector<Recurrence> through_time(const std::vector<Recurrence>& rows, const Vectors& grads,
                                     double corrects) {
  const Vector zeros(rows[0].v.size());
  const std::size_t keys = rows[0].k.size();
  std::vector<Vectors> states{Vectors(keys, zeros)};
  Vectors missing;
  for (const auto& [q, k, v, decay, beta] : rows) {
    Vectors state = states.back();
    missing.push_back(v);
    for (std::size_t i = 0; i < keys; ++i) missing.back() -= corrects * k[i] * (state[i] *= decay);
    for (std::size_t i = 0; i < keys; ++i) state[i] += k[i] * beta * missing.back();
    states.push_back(state);
  }

  std::vector<Recurrence> result(rows.size(), {Vector(keys), Vector(keys), zeros, 0, 0});
  Vectors for_state(keys, zeros);
  for (std::size_t t = rows.size(); t-- > 0;) {
    const auto& [q, k, v, decay, beta] = rows[t];
    Recurrence& own = result[t];
    Vector for_change = zeros;
    for (std::size_t i = 0; i < keys; ++i) for_change += k[i] * (for_state[i] += q[i] * grads[t]);
    own.beta = dot_of(for_change, missing[t]);
    own.v = beta * for_change;
    for (std::size_t i = 0; i < keys; ++i) {
      own.q[i] = dot_of(states[t + 1][i], grads[t]);
      own.k[i] =
          beta * dot_of(for_state[i], missing[t]) - corrects * decay * dot_of(states[t][i], own.v);
      for_state[i] -= corrects * k[i] * own.v;
      own.decay += dot_of(for_state[i], states[t][i]);
      for_state[i] *= decay;
    }
  }
  return result;
}

double length_of(const Vector& x) { return std::sqrt(dot_of(x, x) + ops::DeltaRule::kEps); }

/// The gradient of x, from that of x / length_of(x).
Vector before_normalizing(const Vector& x, const Vector& grad) {
  const double length = length_of(x);
  return (grad - x * (dot_of(grad, x) / (length * length))) / length;
}

}  // namespace

void run(const ops::AttentionBackward& op, In<ops::AttentionBackward> in,
         Out<ops::AttentionBackward> out) {
  const std::int64_t d = in.q.shape()[1] / op.heads;
  const std::int64_t value_size = in.grad.shape()[1] / op.heads;
  const auto one = [&](std::int64_t head, std::int64_t first, std::int64_t end) {
    const std::int64_t kv_head = head / (in.q.shape()[1] / in.k.shape()[1]);
    const auto count = static_cast<std::size_t>(end - first);
    Vectors k, v;
    for (std::int64_t t = first; t < end; ++t) {
      k.push_back(read(in.k, t, kv_head * d, d));
      v.push_back(read(in.v, t, kv_head * value_size, value_size));
    }
    Vectors for_k(count, Vector(k[0].size())), for_v(count, Vector(v[0].size()));
    for (std::int64_t t = first; t < end; ++t) {
      const Vector q = read(in.q, t, head * d, d);
      const Vector grad = read(in.grad, t, head * value_size, value_size);
      Vector scores(-HUGE_VAL, count), slopes(count), for_weights(count);
      for (std::int64_t place = op.first_visible(t - first); place <= t - first; ++place) {
        if (!ops::AttentionBackward::is_chosen(in.chosen, t, place)) continue;
        const auto p = static_cast<std::size_t>(place);
        const double score = op.scale * dot_of(q, k[p]);
        scores[p] = op.cap == 0 ? score : op.cap * std::tanh(score / op.cap);
        slopes[p] = op.scale * (op.cap == 0 ? 1 : 1 - std::pow(scores[p] / op.cap, 2));
        for_weights[p] = dot_of(grad, v[p]);
      }
      const double sink = in.sinks.defined() ? load(in.sinks, head) : -HUGE_VAL;
      Vector weights = std::exp(scores - scores.max());
      weights /= weights.sum() + std::exp(sink - scores.max());
      const Vector for_dots = weights * (for_weights - dot_of(weights, for_weights)) * slopes;
      Vector for_q(q.size());
      for (std::size_t p = 0; p < count; ++p) {
        if (weights[p] == 0) continue;
        for_q += for_dots[p] * k[p];
        for_k[p] += for_dots[p] * q;
        for_v[p] += weights[p] * grad;
      }
      write(for_q, out.for_q, t, head * d);
    }
    for (std::int64_t t = first; t < end; ++t) {
      write(for_k[static_cast<std::size_t>(t - first)], out.for_k, t, head * d);
      write(for_v[static_cast<std::size_t>(t - first)], out.for_v, t, head * value_size);
    }
  };
  for_each_head(ops::sequence_starts(in.positions, 0), op.heads, one);
}

void run(const ops::CausalConvBackward& /*op*/, In<ops::CausalConvBackward> in, const Tensor& out) {
  const std::int64_t taps = in.weight.shape()[0];
  const std::int64_t width = in.weight.shape()[1];
  const auto one = [&](std::int64_t /*head*/, std::int64_t first, std::int64_t end) {
    for (std::int64_t t = first; t < end; ++t) {
      Vector sum(static_cast<std::size_t>(width));
      for (std::int64_t later = 0; later < std::min(taps, end - t); ++later)
        sum += read(in.grad, t + later, 0, width) * read(in.weight, taps - 1 - later, 0, width);
      write(sum, out, t, 0);
    }
  };
  for_each_head(ops::sequence_starts(in.from, -1), 1, one);
}

void run(const ops::DeltaRuleBackward& op, In<ops::DeltaRuleBackward> in,
         Out<ops::DeltaRuleBackward> out) {
  const std::int64_t heads = op.cell[1];
  const std::int64_t keys = op.cell[2];
  const std::int64_t values = op.cell[3];
  const auto one = [&](std::int64_t h, std::int64_t first, std::int64_t end) {
    const auto from = ops::DeltaRule{op.key_heads}.columns_of(h, op.cell);
    const auto to = ops::DeltaRule{heads}.columns_of(h, op.cell);
    const double rate = std::exp(load(in.log_rates, h));
    const auto a = [&](std::int64_t t) { return load(in.a, t * heads + h) + load(in.bias, h); };
    std::vector<Recurrence> rows;
    Vectors grads;
    for (std::int64_t t = first; t < end; ++t) {
      const Vector q = read(in.qkv, t, from.q, keys);
      const Vector k = read(in.qkv, t, from.k, keys);
      rows.push_back({q / length_of(q), k / length_of(k), read(in.qkv, t, from.v, values),
                      std::exp(-rate * softplus(a(t))), logistic(load(in.b, t * heads + h))});
      grads.emplace_back(read(in.grad, t, h * values, values) / std::sqrt(keys));
    }
    for (std::int64_t t = first; const Recurrence& own : through_time(rows, grads, 1)) {
      const Recurrence& row = rows[static_cast<std::size_t>(t - first)];
      write(before_normalizing(read(in.qkv, t, from.q, keys), own.q), out.for_qkv, t, to.q);
      write(before_normalizing(read(in.qkv, t, from.k, keys), own.k), out.for_qkv, t, to.k);
      write(own.v, out.for_qkv, t, to.v);
      store(out.for_a, t * heads + h, -rate * row.decay * own.decay * logistic(a(t)));
      store(out.for_b, t++ * heads + h, own.beta * row.beta * (1 - row.beta));
    }
  };
  for_each_head(ops::sequence_starts(in.from, -1), heads, one);
}

void run(const ops::SelectiveScanBackward& op, In<ops::SelectiveScanBackward> in,
         Out<ops::SelectiveScanBackward> out) {
  const std::int64_t heads = op.cell[1];
  const std::int64_t keys = op.cell[2];
  const std::int64_t values = op.cell[3];
  const auto one = [&](std::int64_t h, std::int64_t first, std::int64_t end) {
    const auto from = ops::SelectiveScan{op.groups}.columns_of(h, op.cell);
    const auto to = ops::SelectiveScan{heads}.columns_of(h, op.cell);
    const double rate = std::exp(load(in.log_rates, h));
    const auto a = [&](std::int64_t t) { return load(in.steps, t * heads + h) + load(in.bias, h); };
    std::vector<Recurrence> rows;
    Vectors grads;
    for (std::int64_t t = first; t < end; ++t) {
      rows.push_back({read(in.xbc, t, from.c, keys), read(in.xbc, t, from.b, keys),
                      read(in.xbc, t, from.x, values), std::exp(-rate * softplus(a(t))),
                      softplus(a(t))});
      grads.push_back(read(in.grad, t, h * values, values));
    }
    for (std::int64_t t = first; const Recurrence& own : through_time(rows, grads, 0)) {
      const auto i = static_cast<std::size_t>(t - first);
      write(own.q, out.for_xbc, t, to.c);
      write(own.k, out.for_xbc, t, to.b);
      write(own.v + load(in.skips, h) * grads[i], out.for_xbc, t, to.x);
      const double for_step = own.beta - rate * rows[i].decay * own.decay;
      store(out.for_steps, t * heads + h, for_step * logistic(a(t)));
      ++t;
    }
  };
  for_each_head(ops::sequence_starts(in.from, -1), heads, one);
}

}  // namespace anybit::reference
