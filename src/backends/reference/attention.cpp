#include <cmath>
#include <vector>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {

void run(const ops::RopeTable& /*op*/, In<ops::RopeTable> in, const Tensor& out) {
  const std::int64_t half = in.frequencies.size();
  for (std::int64_t t = 0; t < in.positions.size(); ++t) {
    for (std::int64_t i = 0; i < half; ++i) {
      const double angle =
          static_cast<float>(load(in.positions, t)) * in.frequencies.data<float>()[i];
      store(out, 2 * t * half + i, std::cos(angle));
      store(out, (2 * t + 1) * half + i, std::sin(angle));
    }
  }
}

void run(const ops::Rope& /*op*/, In<ops::Rope> in, const Tensor& out) {
  const Tensor& x = in.x;
  const Tensor& table = in.table;
  const std::int64_t half = table.shape()[2];
  for (std::int64_t head = 0; head < x.size(); head += 2 * half) {
    const std::int64_t t = head / x.shape()[1];
    for (std::int64_t i = 0; i < half; ++i) {
      const double cos = load(table, 2 * t * half + i);
      const double sin = load(table, (2 * t + 1) * half + i);
      const double a = load(x, head + i);
      const double b = load(x, head + half + i);
      store(out, head + i, a * cos - b * sin);
      store(out, head + half + i, b * cos + a * sin);
    }
  }
}

void run(const ops::Attention& op, In<ops::Attention> in, const Tensor& out) {
  const Tensor& q = in.q;
  const Tensor& keys = in.key_cache;
  const Tensor& values = in.value_cache;
  const std::int64_t start = *in.start.data<std::int32_t>();
  const ops::Attention::Extents size = ops::Attention::extents(q.shape(), keys.shape());
  const std::int64_t d = size.head_size;

  for (std::int64_t t = 0; t < size.tokens; ++t) {
    for (std::int64_t head = 0; head < size.kv_heads; ++head) {
      for (std::int64_t i = 0; i < d; ++i) {
        const std::int64_t source = (t * size.kv_heads + head) * d + i;
        store(keys, size.key_index(head, start + t, i), load(in.k, source));
        store(values, size.value_index(head, start + t, i), load(in.v, source));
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
      store(out, query * d + i, sum / total);
    }
  }
}

}  // namespace anybit::reference
