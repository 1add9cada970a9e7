#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

/// The cell that row t writes, holding the state that it reads.
Tensor open_cell(const auto& in, std::int64_t t) {
  const std::int64_t from = ops::index_at(in.from, t);
  const std::int64_t to = ops::index_at(in.to, t);
  Tensor cell = in.cells.slice(to, 1);
  if (from < 0) std::ranges::fill(cell.span<float>(), 0.0F);
  if (from >= 0 && from != to) copy(in.cells.slice(from, 1), cell);
  return cell;
}

}  // namespace

void run(const ops::CausalConv& /*op*/, In<ops::CausalConv> in, const Tensor& out) {
  const std::int64_t taps = in.weight.shape()[0];
  const std::int64_t width = in.x.shape()[1];
  for (std::int64_t t = 0; t < in.x.shape()[0]; ++t) {
    const Tensor before = open_cell(in, t);
    for (std::int64_t i = 0; i < width; ++i) {
      double sum = 0;
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const double x = tap + 1 < taps ? load(before, tap * width + i) : load(in.x, t * width + i);
        sum += x * load(in.weight, tap * width + i);
        if (tap > 0) store(before, (tap - 1) * width + i, x);
      }
      store(out, t * width + i, sum);
    }
  }
}

void run(const ops::DeltaRule& op, In<ops::DeltaRule> in, const Tensor& out) {
  const std::int64_t heads = in.cells.shape()[1];
  const std::int64_t key_size = in.cells.shape()[2];
  const std::int64_t value_size = in.cells.shape()[3];
  for (std::int64_t t = 0; t < in.qkv.shape()[0]; ++t) {
    const Tensor cell = open_cell(in, t);
    const Tensor row = in.qkv.slice(t, 1);
    const auto length = [&](std::int64_t first) {
      double squares = op.kEps;
      for (std::int64_t i = 0; i < key_size; ++i) squares += std::pow(load(row, first + i), 2);
      return std::sqrt(squares);
    };
    for (std::int64_t h = 0; h < heads; ++h) {
      const auto [q, k, v] = op.columns_of(h, in.cells.shape());
      const double q_length = length(q);
      const double k_length = length(k);
      const double a = load(in.a, t * heads + h) + load(in.bias, h);
      const double decay = std::exp(-std::exp(load(in.log_rates, h)) * softplus(a));
      const double beta = 1 / (1 + std::exp(-load(in.b, t * heads + h)));
      for (std::int64_t j = 0; j < value_size; ++j) {
        const auto place = [&](std::int64_t i) { return (h * key_size + i) * value_size + j; };
        double recalled = 0;
        for (std::int64_t i = 0; i < key_size; ++i)
          recalled += load(row, k + i) / k_length * decay * load(cell, place(i));
        const double change = (load(row, v + j) - recalled) * beta;
        double sum = 0;
        for (std::int64_t i = 0; i < key_size; ++i) {
          store(cell, place(i),
                decay * load(cell, place(i)) + load(row, k + i) / k_length * change);
          sum += load(row, q + i) / q_length * load(cell, place(i));
        }
        store(out, (t * heads + h) * value_size + j, sum / std::sqrt(key_size));
      }
    }
  }
}

void run(const ops::SelectiveScan& op, In<ops::SelectiveScan> in, const Tensor& out) {
  const std::int64_t heads = in.cells.shape()[1];
  const std::int64_t state_size = in.cells.shape()[2];
  const std::int64_t head_size = in.cells.shape()[3];
  for (std::int64_t t = 0; t < in.xbc.shape()[0]; ++t) {
    const Tensor cell = open_cell(in, t);
    const Tensor row = in.xbc.slice(t, 1);
    for (std::int64_t h = 0; h < heads; ++h) {
      const auto [x, b, c] = op.columns_of(h, in.cells.shape());
      const double step = softplus(load(in.steps, t * heads + h) + load(in.bias, h));
      const double decay = std::exp(-std::exp(load(in.log_rates, h)) * step);
      for (std::int64_t j = 0; j < head_size; ++j) {
        double sum = load(in.skips, h) * load(row, x + j);
        for (std::int64_t i = 0; i < state_size; ++i) {
          const std::int64_t place = (h * state_size + i) * head_size + j;
          store(cell, place,
                decay * load(cell, place) + load(row, b + i) * load(row, x + j) * step);
          sum += load(row, c + i) * load(cell, place);
        }
        store(out, (t * heads + h) * head_size + j, sum);
      }
    }
  }
}

}  // namespace anybit::reference
