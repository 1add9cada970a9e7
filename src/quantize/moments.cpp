#include "quantize/moments.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "anybit/core/parallel.hpp"
#include "quantize/source.hpp"

namespace anybit::quantizer {
namespace {

/// By the importance of the longest run that a column is in, then of the next, and last its own.
std::vector<std::int32_t> order_by(const std::vector<double>& importance,
                                   std::span<const std::int64_t> groups) {
  std::vector<std::vector<std::pair<double, std::int64_t>>> keys(importance.size());
  const auto add_keys = [&](std::int64_t length) {
    for (std::int64_t first = 0; first < std::ssize(keys); first += length) {
      const double sum =
          std::accumulate(importance.begin() + first, importance.begin() + first + length, 0.0);
      for (auto& key : std::span(keys.begin() + first, keys.begin() + first + length))
        key.emplace_back(-sum, first);
    }
  };
  for (auto length = groups.rbegin(); length != groups.rend(); ++length) {
    if (std::ssize(keys) % *length == 0) add_keys(*length);
  }
  add_keys(1);
  std::vector<std::int32_t> order(importance.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int32_t column) -> const auto& {
    return keys[static_cast<std::size_t>(column)];
  });
  return order;
}

/// Turns H into L and D, from the last row to the first.
std::vector<float> factorize(Triangle& h) {
  std::vector<float> costs(static_cast<std::size_t>(h.size));
  for (std::int64_t end = h.size, first = 0; end > 0; end = first) {
    first = (end - 1) / Triangle::kRows * Triangle::kRows;
    // The panel's own square first. Until the end, a row is Dⱼ times that of L.
    const auto eliminate = [&](std::int64_t from, std::int64_t to) {
      for (std::int64_t j = end - 1; j > first; --j) {
        const float* pivot = h.row(j);
        for (std::int64_t i = std::max(first, from); i < j; ++i) {
          float* row = h.row(i);
          const float share = pivot[i] / pivot[j];
          for (std::int64_t k = from; k < std::min(to, i + 1); ++k) row[k] -= share * pivot[k];
        }
      }
    };
    eliminate(first, end);
    parallel_for(first / Triangle::kRows, 1, [&](std::int64_t begin, std::int64_t stop) {
      for (std::int64_t i = begin; i < stop; ++i)
        eliminate(i * Triangle::kRows, (i + 1) * Triangle::kRows);
    });

    const Tensor roots = Tensor::empty(DType::f32, {end - first, first});
    for (std::int64_t j = first; j < end; ++j) {
      float* row = h.row(j);
      const float cost = costs[static_cast<std::size_t>(j)] = row[j];
      std::transform(row, row + first, roots.data<float>() + (j - first) * first,
                     [factor = 1 / std::sqrt(cost)](float x) { return x * factor; });
      std::transform(row, row + j, row, [&](float x) { return x / cost; });
      std::fill(row + j, row + end, 0.0F);
    }
    h.add_square(roots, -1, Precision::exact);
  }
  return costs;
}

}  // namespace

Triangle::Triangle(std::int64_t columns)
    : size(columns), elements(Tensor::zeros(DType::f32, {start(panels())})) {}

void Triangle::add_square(const Tensor& x, float factor, Precision precision) {
  const Tensor columns = compute(ops::Transpose{}, x);
  const std::int64_t count = ceil_div(x.shape()[1], kRows);
  // The shortest and the longest take turns, so that each thread gets as much.
  parallel_for(count, 1, [&](std::int64_t begin, std::int64_t stop) {
    for (std::int64_t i = begin; i < stop; ++i) {
      const Tensor sums = panel(i % 2 == 0 ? count - 1 - i / 2 : i / 2);
      const std::int64_t rows = sums.shape()[0];
      const std::int64_t end = sums.shape()[1];
      const Tensor others = columns.slice(0, end);
      const Tensor part = compute(
          ops::QuantizedMatmul{
              .shape = others.shape(), .precision = precision, .rounds_floats = true},
          columns.slice(end - rows, rows), Tensor(), others);
      std::ranges::transform(sums.span<float>(), part.span<float>(), sums.data<float>(),
                             [&](float sum, float term) { return sum + factor * term; });
    }
  });
}

void Moments::add(const Tensor& x) {
  sums_.add_square(x, 1, Precision::fast);  // It errs far less than the damping.
  tokens_ += x.shape()[0];
}

// A sample shows relations between columns that other texts do not have, the more so the fewer its
// tokens are. So each column's own square is raised by a share of itself. The usual share of their
// mean would do harm here: a few inputs are thousands of times as large as the rest. On held-out
// text, a factor from 4 to 12 did equally well.
Feedback Moments::feedback(std::span<const std::int64_t> groups, double extra) const {
  const auto tokens = static_cast<double>(std::max<std::int64_t>(tokens_, 1));
  const double damping = 0.02 + 6 * static_cast<double>(sums_.size) / tokens;
  std::vector<double> squares;
  squares.reserve(static_cast<std::size_t>(sums_.size));
  for (std::int64_t i = 0; i < sums_.size; ++i) squares.push_back(sums_.row(i)[i] / tokens);
  if (!std::isfinite(std::accumulate(squares.begin(), squares.end(), 0.0)))
    throw FormatError("the model computes a NaN or an infinity; its weights are damaged");
  std::vector<double> sorted = squares;
  std::ranges::sort(sorted);
  const double floor = 0.02 * sorted[sorted.size() / 2] + 1e-20;

  Feedback result{order_by(squares, groups), Triangle(sums_.size), {}};
  parallel_for(sums_.size, 64, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t j = begin; j < end; ++j) {
      float* row = result.shares.row(j);
      const std::int32_t* order = result.order.data();
      for (std::int64_t i = 0; i <= j; ++i)
        row[i] = static_cast<float>(
            sums_.row(std::max(order[i], order[j]))[std::min(order[i], order[j])] / tokens);
      row[j] = static_cast<float>(row[j] * (1 + damping) + floor + extra);
    }
  });
  result.costs = factorize(result.shares);
  return result;
}

}  // namespace anybit::quantizer
