#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {

namespace {

/// The numbers of the scores, the best first.
std::vector<std::size_t> ranking_of(std::span<const float> scores) {
  const auto is_better = ops::ChooseExperts::is_better;
  std::vector<std::size_t> ranking(scores.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::sort(ranking, [&](std::size_t a, std::size_t b) {
    return is_better(scores[a], scores[b]) || (!is_better(scores[b], scores[a]) && a < b);
  });
  return ranking;
}

void keep_best_groups(const ops::ChooseExperts& op, std::span<float> scores) {
  const std::size_t size = scores.size() / static_cast<std::size_t>(op.groups);
  std::vector<float> sums;
  for (std::size_t first = 0; first < scores.size(); first += size) {
    const std::vector<std::size_t> own = ranking_of(scores.subspan(first, size));
    sums.push_back(scores[first + own[0]] + scores[first + own[1]]);
  }
  for (std::int64_t rank = 0; const std::size_t group : ranking_of(sums)) {
    if (rank++ >= op.best_groups) std::ranges::fill(scores.subspan(group * size, size), -INFINITY);
  }
}

}  // namespace

void run(const ops::ChooseExperts& op, In<ops::ChooseExperts> in, Out<ops::ChooseExperts> out) {
  const std::int64_t all = in.scores.shape()[1];
  for (std::int64_t t = 0; t < in.scores.shape()[0]; ++t) {
    const float* given = in.scores.data<float>() + t * all;
    std::vector<float> scores(given, given + all);
    if (op.groups > 0) keep_best_groups(op, scores);
    std::vector<std::size_t> ranking = ranking_of(scores);
    if (op.renormalize) ranking.resize(static_cast<std::size_t>(op.slots));

    const double best = scores[ranking.front()];
    const auto share = [&](std::size_t expert) {
      return in.shares.defined() ? in.shares.slice(t, 1).span<float>()[expert]
                                 : std::exp(scores[expert] - best);
    };
    double total = in.shares.defined() ? op.eps : 0;
    for (const std::size_t expert : ranking) total += share(expert);
    if (in.shares.defined() && !op.renormalize) total = 1;
    for (std::int64_t slot = 0; slot < op.slots; ++slot) {
      const std::size_t expert = ranking[static_cast<std::size_t>(slot)];
      const double factor = in.factors.defined() ? in.factors.span<float>()[expert] : 1;
      store(out.experts, t * op.slots + slot, static_cast<double>(expert));
      store(out.weights, t * op.slots + slot, share(expert) / total * factor);
    }
  }
}

void run(const ops::RoutedMatmul& op, In<ops::RoutedMatmul> in, const Tensor& out) {
  const std::int64_t depth = op.depth();
  const std::int64_t sharing_x = in.x.shape().rank() == 2 ? in.experts.shape()[1] : 1;
  for (std::int64_t slot = 0; slot < in.experts.size(); ++slot) {
    const std::int64_t expert = ops::index_at(in.experts, slot);
    if (!op.has(expert)) {
      std::fill_n(out.data<float>() + slot * op.width(), op.width(), 0.0F);
      continue;
    }
    const std::int64_t first_row = (expert - op.first) * op.rows();
    const MatrixInputs<Tensor> own =
        op.resident > 0 ? op.read_expert(expert - op.first) : MatrixInputs<Tensor>();
    const StoredWeights stored(op.format, op.shape[1],
                               op.resident > 0 ? referring_to(own) : in.matrix);
    const std::int64_t top = op.resident > 0 ? 0 : first_row;
    for (std::int64_t n = 0; n < op.width(); ++n) {
      double sum = in.bias.defined() ? load(in.bias, first_row + n) : 0;
      for (std::int64_t k = 0; k < depth; ++k)
        sum += load(in.x, slot / sharing_x * depth + k) *
               (op.backward ? stored(top + k, n) : stored(top + n, k));
      store(out, slot * op.width() + n, sum);
    }
  }
}

void run(const ops::MixExperts& /*op*/, In<ops::MixExperts> in, const Tensor& out) {
  const std::int64_t slots = in.y.shape()[1];
  const std::int64_t width = in.y.shape()[2];
  for (std::int64_t i = 0; i < out.size(); ++i) {
    double sum = 0;
    for (std::int64_t slot = i / width * slots; slot < (i / width + 1) * slots; ++slot)
      sum += load(in.weights, slot) * load(in.y, slot * width + i % width);
    store(out, i, sum);
  }
}

}  // namespace anybit::reference
