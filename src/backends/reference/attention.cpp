#include <algorithm>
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

namespace {

/// The keys or the values, in floats or in bytes.
struct Cache {
  using Bytes = ops::KvBytes;
  const Tensor& pages;
  ops::KvLayout layout;
  decltype(&ops::KvLayout::key_index) index_of;

  bool in_bytes() const { return pages.dtype() == DType::i8; }
  std::int64_t size() const { return layout.head_size - Bytes::extra_in(pages.dtype()); }

  double read(std::int64_t head, std::int64_t position, std::int64_t i) const {
    const double element = load(pages, (layout.*index_of)(head, position, i));
    if (!in_bytes()) return element;
    const std::int8_t byte = pages.data<std::int8_t>()[(layout.*index_of)(head, position, size())];
    return element * Bytes::scale_of(static_cast<std::uint8_t>(byte));
  }

  /// From x[first] on.
  void write(std::int64_t head, std::int64_t position, const Tensor& x, std::int64_t first) const {
    const std::int64_t d = size();
    const auto at = [&](std::int64_t i) { return (layout.*index_of)(head, position, i); };
    if (!in_bytes()) {
      for (std::int64_t i = 0; i < d; ++i) store(pages, at(i), load(x, first + i));
      return;
    }
    double absmax = 0;
    for (std::int64_t i = 0; i < d; ++i) absmax = max_or_nan(absmax, std::fabs(load(x, first + i)));
    const std::uint8_t byte = Bytes::byte_for(static_cast<float>(absmax));
    pages.data<std::int8_t>()[at(d)] = static_cast<std::int8_t>(byte);
    for (std::int64_t i = 0; i < d; ++i) {
      const float steps = static_cast<float>(load(x, first + i)) / Bytes::scale_of(byte);
      store(pages, at(i), std::isnan(steps) ? 0 : std::nearbyint(steps));
    }
  }
};

/// Head number `query`, counted through all rows, of d elements in q and `value_size` in the
/// output: softmax(scores) · values. `score(p, q · key)` gives that of key p, from 0 to `count`,
/// and `key(p, i)` its element i.
void attend_one(const Tensor& q, std::int64_t query, std::int64_t d, std::int64_t value_size,
                const auto& score, std::int64_t count, const auto& key, const auto& value,
                double sink, const Tensor& out) {
  std::vector<double> weights;
  double largest = -HUGE_VAL;
  for (std::int64_t p = 0; p < count; ++p) {
    double dot = 0;
    for (std::int64_t i = 0; i < d; ++i) dot += load(q, query * d + i) * key(p, i);
    largest = max_or_nan(largest, weights.emplace_back(score(p, dot)));
  }
  double total = std::exp(sink - largest);
  for (double& weight : weights) total += weight = std::exp(weight - largest);

  for (std::int64_t i = 0; i < value_size; ++i) {
    double sum = 0;
    std::int64_t p = 0;
    for (const double weight : weights) sum += weight * value(p++, i);
    store(out, query * value_size + i, sum / total);
  }
}

void attend(const ops::PagedAttention& op, In<ops::PagedAttention> in,
            const ops::PagedAttention::Rows& rows, const Tensor& out) {
  const Tensor& q = in.q;
  const auto size = op.extents(q.shape(), in.key_cache.type());
  const Cache keys{in.key_cache, size.keys(), &ops::KvLayout::key_index};
  const Cache values =
      in.v.defined() ? Cache{in.value_cache, size.values(), &ops::KvLayout::value_index} : keys;
  const std::int64_t d = size.head_size;
  const std::int64_t end = rows.first + rows.count;
  const auto position_of = [&](std::int64_t t) { return rows.start + t - rows.first; };

  for (std::int64_t t = rows.first; t < end; ++t) {
    const std::int64_t place = rows.place_of(position_of(t));
    for (std::int64_t head = 0; head < size.kv_heads; ++head) {
      keys.write(head, place, in.k, (t * size.kv_heads + head) * d);
      if (in.v.defined())
        values.write(head, place, in.v, (t * size.kv_heads + head) * size.value_size);
    }
  }

  // One query at a time, so only one row of the score matrix ever exists.
  for (std::int64_t query = rows.first * size.heads; query < end * size.heads; ++query) {
    const std::int64_t position = position_of(query / size.heads);
    const std::int64_t kv_head = query % size.heads / (size.heads / size.kv_heads);
    const std::int64_t first = op.first_visible(position);
    const auto key = [&](std::int64_t p, std::int64_t i) {
      return keys.read(kv_head, rows.place_of(first + p), i);
    };
    const auto value = [&](std::int64_t p, std::int64_t i) {
      return values.read(kv_head, rows.place_of(first + p), i);
    };
    const double sink = in.sinks.defined() ? load(in.sinks, query % size.heads) : -HUGE_VAL;
    const auto score = [&](std::int64_t p, double dot) {
      if (in.chosen.defined()) {
        const auto* words = in.chosen.slice(query / size.heads, 1).data<std::int32_t>();
        if ((words[(first + p) / ops::kPageTokens] >> (first + p) % ops::kPageTokens & 1) == 0)
          return -HUGE_VAL;
      }
      dot *= op.scale_for(d);
      return op.cap == 0 ? dot : op.cap * std::tanh(dot / op.cap);
    };
    const std::int64_t last =
        in.last_seen.defined() ? ops::index_at(in.last_seen, query / size.heads) : position;
    attend_one(q, query, d, size.value_size, score, last + 1 - first, key, value, sink, out);
  }
}

}  // namespace

void run(const ops::PagedAttention& op, In<ops::PagedAttention> in, const Tensor& out) {
  if (in.rotation.defined()) {
    const auto turned = [&](const Tensor& x) {
      Tensor result = Tensor::empty(x.type());
      run(ops::Rope{}, {x, in.rotation}, result);
      return result;
    };
    return run(op,
               {turned(in.q), turned(in.k), in.v, in.key_cache, in.value_cache, in.positions,
                in.sequences, in.page_table, in.sinks, Tensor(), in.chosen, in.last_seen},
               out);
  }
  ops::PagedAttention::for_each_sequence(
      in, [&](const ops::PagedAttention::Rows& rows) { attend(op, in, rows, out); });
}

void run(const ops::ChooseKeys& op, In<ops::ChooseKeys> in, const Tensor& out) {
  const std::int64_t d = in.k.shape()[1];
  for (std::int64_t row = 0; row < in.positions.size(); ++row) {
    const std::int64_t position = in.positions.data<std::int32_t>()[row];
    for (std::int64_t i = 0; i < d; ++i)
      store(in.cache, ops::ChooseKeys::key_index(in, row, position) + i, load(in.k, row * d + i));

    // Each whole run, as minus its score and its first place.
    std::vector<std::pair<double, std::int64_t>> runs;
    std::int64_t place = 0;
    for (; place + op.run <= position + 1; place += op.run) {
      const std::int64_t key = ops::ChooseKeys::key_index(in, row, place + op.run - 1);
      double score = 0;
      for (std::int64_t head = row * in.q.shape()[1]; head < (row + 1) * in.q.shape()[1];
           head += d) {
        double dot = 0;
        for (std::int64_t i = 0; i < d; ++i) dot += load(in.q, head + i) * load(in.cache, key + i);
        score += std::isnan(dot) ? HUGE_VAL : std::max(dot, 0.0);
      }
      runs.emplace_back(-score, place);
    }
    std::ranges::sort(runs);
    runs.resize(std::min(runs.size(), static_cast<std::size_t>(op.most)));
    runs.emplace_back(0, place);

    const std::span<std::int32_t> words = out.slice(row, 1).span<std::int32_t>();
    std::ranges::fill(words, 0);
    for (const auto& [score, first] : runs) {
      for (place = first; place < std::min(first + op.run, position + 1); ++place)
        words[static_cast<std::size_t>(place / ops::kPageTokens)] |= 1 << place % ops::kPageTokens;
    }
  }
}

void run(const ops::SelfAttention& op, In<ops::SelfAttention> in, const Tensor& out) {
  const std::int64_t width = in.q.shape()[1];
  const std::int64_t d = width / op.heads;
  for (std::int64_t first = 0, end = 0; first < in.sequences.size(); first = end) {
    end = ops::SelfAttention::end_of_sequence(in.sequences, first);
    for (std::int64_t at = first * width; at < end * width; at += d) {
      const std::int64_t row = at / width;
      const std::int64_t window = op.window > 0 ? op.window : end;
      const std::int64_t from = std::max(first, row - window + 1);
      const std::int64_t head = from * width + at % width;
      const auto score = [&](std::int64_t p, double dot) {
        if (!in.by_distance.defined()) return dot / std::sqrt(d);
        const std::int64_t reach = in.by_distance.shape()[1] / 2;
        const std::int64_t own = reach + std::clamp(from + p - row, -reach, reach);
        return dot / std::sqrt(d) + load(in.by_distance.slice(at % width / d, 1), own);
      };
      const auto key = [&](std::int64_t p, std::int64_t i) {
        return load(in.k, head + p * width + i);
      };
      const auto value = [&](std::int64_t p, std::int64_t i) {
        return load(in.v, head + p * width + i);
      };
      attend_one(in.q, at / d, d, d, score, std::min(end, row + window) - from, key, value,
                 -HUGE_VAL, out);
    }
  }
}

}  // namespace anybit::reference
