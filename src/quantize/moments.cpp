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
  if (groups.front() > 8) add_keys(1);
  for (std::int64_t column = 0; auto& key : keys) key.emplace_back(0, column++);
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

/// Makes v[places, any] into D⁻¹ · L⁻ᵀ · v, from the last panel to the first.
void solve(const Feedback& feedback, const Tensor& v) {
  const Triangle& shares = feedback.shares;
  const std::int64_t width = v.shape()[1];
  const auto row = [&](std::int64_t j) { return v.data<float>() + j * width; };
  for (std::int64_t end = shares.size, first = 0; end > 0; end = first) {
    first = (end - 1) / Triangle::kRows * Triangle::kRows;
    if (const std::int64_t later = shares.size - end; later > 0) {
      const Tensor below = Tensor::empty(DType::f32, {later, end - first});
      for (std::int64_t j = 0; j < later; ++j)
        std::copy_n(shares.row(end + j) + first, end - first,
                    below.data<float>() + j * (end - first));
      const Tensor part =
          compute(ops::Matmul{}, compute(ops::Transpose{}, below), v.slice(end, later));
      std::transform(row(first), row(end), part.data<float>(), row(first), std::minus());
    }
    parallel_for(width, 64, [&](std::int64_t begin, std::int64_t stop) {
      for (std::int64_t j = end - 1; j > first; --j) {
        for (std::int64_t i = first; i < j; ++i) {
          std::transform(
              row(i) + begin, row(i) + stop, row(j) + begin, row(i) + begin,
              [share = shares.row(j)[i]](float own, float other) { return own - share * other; });
        }
      }
    });
  }
  for (std::int64_t j = 0; j < shares.size; ++j) {
    std::transform(
        row(j), row(j + 1), row(j),
        [cost = feedback.costs[static_cast<std::size_t>(j)]](float x) { return x / cost; });
  }
}

void add_to(const Tensor& sums, const Tensor& terms, double factor) {
  std::ranges::transform(
      sums.span<float>(), terms.span<float>(), sums.data<float>(),
      [by = static_cast<float>(factor)](float sum, float term) { return sum + by * term; });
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
      add_to(sums, part, factor);
    }
  });
}

void Moments::add(const Tensor& x, const Tensor& drift) {
  sums_.add_square(x, 1, Precision::fast);  // It errs far less than the damping.
  tokens_ += static_cast<double>(x.shape()[0]);
  squares_ += static_cast<double>(x.shape()[0]);
  if (!drift.defined()) return;
  if (!drifts_.defined()) drifts_ = Tensor::zeros(DType::f32, {sums_.size, drift.shape()[1]});
  add_to(drifts_, rough_product(compute(ops::Transpose{}, x), compute(ops::Transpose{}, drift)), 1);
}

void Moments::lean_on(const Moments& others, double tokens) {
  const double each = tokens / others.tokens_;
  add_to(sums_.elements, others.sums_.elements, each);
  tokens_ += tokens;
  squares_ += each * each * others.squares_;
  if (!others.drifts_.defined()) return;
  if (!drifts_.defined()) drifts_ = Tensor::zeros(DType::f32, others.drifts_.shape());
  add_to(drifts_, others.drifts_, each);
}

// A sample shows relations between columns that other texts do not have, the more so the fewer its
// tokens are. So each column's own square is raised by a share of itself. The usual share of their
// mean would do harm here: a few inputs are thousands of times as large as the rest. On text like
// the sample, any factor from 2 to 15 does about as well. On other text, 2 does a fifth more damage
// than 15.
Feedback Moments::feedback(const Ordering& ordering, double extra) const {
  const double tokens = std::max(tokens_, 1.0);
  const double noise = std::max(squares_, 1.0) / tokens / tokens;
  const double damping = 0.02 + 12 * static_cast<double>(sums_.size) * noise;
  const auto input_of = [&](std::int32_t column) {
    return ordering.inputs.defined() ? ordering.inputs.data<std::int32_t>()[column] : column;
  };
  std::vector<double> squares;
  squares.reserve(static_cast<std::size_t>(sums_.size));
  for (std::int32_t i = 0; i < sums_.size; ++i)
    squares.push_back(sums_.row(input_of(i))[input_of(i)] / tokens);
  if (!std::isfinite(std::accumulate(squares.begin(), squares.end(), 0.0)))
    throw FormatError("the model computes a NaN or an infinity; its weights are damaged");
  std::vector<double> sorted = squares;
  std::ranges::sort(sorted);
  // An input that a few tokens have left at rest may be large for the next. With no tokens at all,
  // as for a lookup, all count alike.
  const double floor = tokens_ == 0 ? 1 : (0.02 + 64 * noise) * sorted[sorted.size() / 2] + 1e-20;

  Feedback result{{}, order_by(squares, ordering.groups), Triangle(sums_.size)};
  std::ranges::transform(result.stored, std::back_inserter(result.order), input_of);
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
  if (!drifts_.defined()) return result;
  result.drift_of = drift_of_;
  result.shifts = compute(ops::Embedding{}, drifts_, Tensor::from(result.order));
  for (float& sum : result.shifts.span<float>()) sum /= static_cast<float>(tokens);
  solve(result, result.shifts);
  return result;
}

}  // namespace anybit::quantizer
