#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {

void run(const ops::ChooseExperts& op, In<ops::ChooseExperts> in, Out<ops::ChooseExperts> out) {
  const std::int64_t all = in.scores.shape()[1];
  for (std::int64_t t = 0; t < in.scores.shape()[0]; ++t) {
    const float* scores = in.scores.data<float>() + t * all;
    std::vector<std::int64_t> ranking(static_cast<std::size_t>(all));
    std::iota(ranking.begin(), ranking.end(), 0);
    std::ranges::sort(ranking, [&](std::int64_t a, std::int64_t b) {
      return op.is_better(scores[a], scores[b]) || (!op.is_better(scores[b], scores[a]) && a < b);
    });
    if (op.renormalize) ranking.resize(static_cast<std::size_t>(op.slots));

    const double best = scores[ranking.front()];
    double total = 0;
    for (const std::int64_t expert : ranking) total += std::exp(scores[expert] - best);
    for (std::int64_t slot = 0; slot < op.slots; ++slot) {
      const std::int64_t expert = ranking[static_cast<std::size_t>(slot)];
      const double factor = in.factors.defined() ? load(in.factors, expert) : 1;
      store(out.experts, t * op.slots + slot, static_cast<double>(expert));
      store(out.weights, t * op.slots + slot, std::exp(scores[expert] - best) / total * factor);
    }
  }
}

void run(const ops::RoutedMatmul& op, In<ops::RoutedMatmul> in, const Tensor& out) {
  const std::int64_t depth = op.shape[1];
  const StoredWeights stored(op.format, depth, in.matrix);
  const std::int64_t sharing_x = in.x.shape().rank() == 2 ? in.experts.shape()[1] : 1;
  for (std::int64_t slot = 0; slot < in.experts.size(); ++slot) {
    const std::int64_t expert = ops::index_at(in.experts, slot);
    for (std::int64_t n = 0; n < op.width(); ++n) {
      const std::int64_t row = (expert - op.first) * op.width() + n;
      double sum = op.has(expert) && in.bias.defined() ? load(in.bias, row) : 0;
      for (std::int64_t k = 0; op.has(expert) && k < depth; ++k)
        sum += load(in.x, slot / sharing_x * depth + k) * stored(row, k);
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
