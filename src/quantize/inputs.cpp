#include "quantize/inputs.hpp"

#include <cmath>

namespace anybit::quantizer {

Inputs::Inputs(const Use& use, const Streams& streams, const Streams& originals)
    : use_(use), streams_(streams), originals_(originals) {}

// An expert's error counts as much as its share of the token's result.
std::vector<std::vector<Inputs::Row>> Inputs::rows_by_expert() const {
  std::vector<std::vector<Row>> all(static_cast<std::size_t>(use_.expert_count));
  for (std::size_t text = 0; text < streams_.size(); ++text) {
    const Tensor& experts = streams_[text].carried.at(use_.experts.index);
    const float* shares = streams_[text].carried.at(use_.shares.index).data<float>();
    const std::int64_t slots = experts.shape().columns();
    for (std::int64_t i = 0; i < experts.size(); ++i)
      all.at(static_cast<std::size_t>(experts.data<std::int32_t>()[i]))
          .push_back({text, i / slots, i % slots, shares[i]});
  }
  for (std::vector<Row>& rows : all) {
    double squares = 1e-30;
    for (const Row& row : rows) squares += row.weight * row.weight;
    const auto factor = static_cast<float>(std::sqrt(static_cast<double>(rows.size()) / squares));
    for (Row& row : rows) row.weight *= factor;
  }
  return all;
}

/// f32[rows, columns]: the value, or how far it is from the original's.
Tensor Inputs::gather(std::span<const Row> rows, ir::ValueId value, bool as_drift) const {
  const Shape& shape = streams_.front().carried.at(value.index).shape();
  const std::int64_t columns = shape.columns();
  const Tensor all = Tensor::empty(DType::f32, {std::ssize(rows), columns});
  for (float* out = all.data<float>(); const Row& row : rows) {
    const std::int64_t first =
        (shape.rank() == 3 ? row.token * shape[1] + row.slot : row.token) * columns;
    const auto in = [&](const Streams& streams) {
      return streams[row.text].carried.at(value.index).data<float>() + first;
    };
    const float* own = in(streams_);
    const float* original = as_drift ? in(originals_) : own;
    out = std::transform(own, own + columns, original, out,
                         [as_drift, weight = row.weight](float x, float wanted) {
                           return weight * (as_drift ? wanted - x : x);
                         });
  }
  return all;
}

// A product that is added to the residual stream can also make up for the drift of that.
Moments Inputs::moments_of(std::span<const Row> rows, const Tensor& weights) const {
  constexpr std::size_t kAtOnce = 1024;
  Moments moments(weights.shape()[1], use_.residual ? DriftOf::outputs : DriftOf::inputs);
  for (std::size_t first = 0; first < rows.size(); first += kAtOnce) {
    const std::span<const Row> some = rows.subspan(first, std::min(kAtOnce, rows.size() - first));
    Tensor drift = originals_.empty() ? Tensor() : gather(some, use_.input, true);
    if (drift.defined() && use_.residual)
      drift = compute(ops::Add{}, rough_product(drift, weights), gather(some, use_.residual, true));
    moments.add(gather(some, use_.input, false), drift);
  }
  return moments;
}

Inputs::Result Inputs::round(const Tensor& weights, const Target& target,
                             FunctionRef<void(const Rounded&)> take, const Inspect& inspect) {
  // The last matrix of each expert has inputs of its own.
  if (!whole_ && (!use_.experts || of_text(0).shape().rank() == 2)) {
    std::vector<Row> rows;
    for (std::size_t text = 0; use_.input && text < streams_.size(); ++text) {
      for (std::int64_t token = 0; token < of_text(text).shape()[0]; ++token)
        rows.push_back({text, token});
    }
    whole_ = moments_of(rows, weights);
  }

  Result result{Tensor::empty(DType::f16, weights.shape())};
  const std::int64_t count = weights.shape()[0] / use_.expert_count;
  const auto round_from = [&](std::int64_t first, const Moments& moments) {
    const Feedback feedback = moments.feedback(target.ordering, target.extra);
    if (inspect && first == 0) inspect(weights.slice(0, count), feedback);
    result.loss +=
        round_matrix(weights.slice(first, count), feedback, target.encoding, [&](Rounded rows) {
          rows.first += first;
          copy(compute(ops::Cast{DType::f16}, rows.weights),
               result.weights.slice(rows.first, rows.weights.shape()[0]));
          take(rows);
        });
  };
  if (whole_ && !use_.experts) {
    round_from(0, *whole_);
    return result;
  }
  for (std::int64_t first = 0; const std::vector<Row>& rows : rows_by_expert()) {
    Moments moments = moments_of(rows, weights);
    // So an expert that is seldom chosen goes by the tokens of all.
    if (whole_) moments.lean_on(*whole_, static_cast<double>(weights.shape()[1]));
    round_from(std::exchange(first, first + count), moments);
  }
  return result;
}

}  // namespace anybit::quantizer
