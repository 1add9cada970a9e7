#include <cmath>
#include <vector>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {

void run(const ops::RopeTable& /*op*/, Tensors in, Tensors out) {
  const std::int64_t half = in[1].size();
  for (std::int64_t t = 0; t < in[0].size(); ++t) {
    for (std::int64_t i = 0; i < half; ++i) {
      const double angle = static_cast<float>(load(in[0], t)) * in[1].data<float>()[i];
      store(out[0], 2 * t * half + i, std::cos(angle));
      store(out[0], (2 * t + 1) * half + i, std::sin(angle));
    }
  }
}

void run(const ops::Rope& /*op*/, Tensors in, Tensors out) {
  const Tensor& x = in[0];
  const Tensor& table = in[1];
  const std::int64_t half = table.shape()[2];
  for (std::int64_t head = 0; head < x.size(); head += 2 * half) {
    const std::int64_t t = head / x.shape()[1];
    for (std::int64_t i = 0; i < half; ++i) {
      const double cos = load(table, 2 * t * half + i);
      const double sin = load(table, (2 * t + 1) * half + i);
      const double a = load(x, head + i);
      const double b = load(x, head + half + i);
      store(out[0], head + i, a * cos - b * sin);
      store(out[0], head + half + i, b * cos + a * sin);
    }
  }
}

void run(const ops::Attention& op, Tensors in, Tensors out) {
  const Tensor& q = in[0];
  const Tensor& keys = in[3];
  const Tensor& values = in[4];
  const std::int64_t start = *in[5].data<std::int32_t>();
  const ops::Attention::Extents size = ops::Attention::extents(q.shape(), keys.shape());
  const std::int64_t d = size.head_size;

  for (std::int64_t t = 0; t < size.tokens; ++t) {
    for (std::int64_t head = 0; head < size.kv_heads; ++head) {
      for (std::int64_t i = 0; i < d; ++i) {
        const std::int64_t source = (t * size.kv_heads + head) * d + i;
        store(keys, size.key_index(head, start + t, i), load(in[1], source));
        store(values, size.value_index(head, start + t, i), load(in[2], source));
      }
    }
  }

  // One query at a time, so only one row of the score matrix ever exists.
  for (std::int64_t query = 0; query < size.tokens * size.heads; ++query) {
    const std::int64_t position = start + query / size.heads;
    const std::int64_t kv_head = query % size.heads / (size.heads / size.kv_heads);
    const std::int64_t first = op.first_visible(position);

    std::vector<double> weights;
    double largest = -HUGE_VAL;
    for (std::int64_t p = first; p <= position; ++p) {
      double dot = 0;
      for (std::int64_t i = 0; i < d; ++i) {
        dot += load(q, query * d + i) * load(keys, size.key_index(kv_head, p, i));
      }
      largest = max_or_nan(largest, weights.emplace_back(dot * op.scale_for(d)));
    }
    double total = 0;
    for (double& weight : weights) total += weight = std::exp(weight - largest);

    for (std::int64_t i = 0; i < d; ++i) {
      double sum = 0;
      std::int64_t p = first;
      for (const double weight : weights) {
        sum += weight * load(values, size.value_index(kv_head, p++, i));
      }
      store(out[0], query * d + i, sum / total);
    }
  }
}

}  // namespace anybit::reference
