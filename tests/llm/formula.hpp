// The parts of a forward pass for one token, in doubles and without any of anybit's ops. A weight
// is made up when it is first used, so a formula also says what its checkpoint holds.
#pragma once

#include <numbers>
#include <numeric>
#include <valarray>

#include "llm/tiny_model.hpp"

namespace anybit::llm::formula {

using Vector = std::valarray<double>;

/// Piece `i` of x, which is cut into pieces of `size`.
inline Vector piece(const Vector& x, std::size_t i, std::size_t size) {
  return x[std::slice(i * size, size, 1)];
}
inline double dot(const Vector& a, const Vector& b) { return Vector(a * b).sum(); }
inline Vector sigmoid(const Vector& x) { return 1.0 / (1.0 + exp(-x)); }
inline Vector silu(const Vector& x) { return x * sigmoid(x); }
inline Vector gelu_by_tanh(const Vector& x) {
  return 0.5 * x * (1.0 + tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

/// Scales each piece of `size` to a mean square of 1.
inline Vector normalized(Vector x, std::size_t size, double eps = 1e-6) {
  for (std::size_t i = 0; i < x.size() / size; ++i) {
    const Vector own = piece(x, i, size);
    const double mean_square = dot(own, own) / static_cast<double>(size);
    x[std::slice(i * size, size, 1)] = own / std::sqrt(mean_square + eps);
  }
  return x;
}

inline Vector frequencies(double theta, std::size_t head_size) {
  Vector result(head_size / 2);
  for (std::size_t i = 0; i < result.size(); ++i)
    result[i] = std::pow(theta, -static_cast<double>(i) / static_cast<double>(result.size()));
  return result;
}

/// In each head, turns element i of the first half with element i of the second by angles[i].
inline Vector turned(const Vector& x, const Vector& angles) {
  const std::size_t half = angles.size();
  Vector result(x.size());
  for (std::size_t i = 0; i < x.size() / half; i += 2) {
    const Vector first = piece(x, i, half);
    const Vector second = piece(x, i + 1, half);
    result[std::slice(i * half, half, 1)] = first * cos(angles) - second * sin(angles);
    result[std::slice((i + 1) * half, half, 1)] = second * cos(angles) + first * sin(angles);
  }
  return result;
}

/// The `count` best experts, each with its share of a softmax over them.
inline std::map<std::size_t, double> best_experts(const Vector& scores, std::size_t count) {
  std::vector<std::size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](std::size_t a, std::size_t b) { return scores[a] > scores[b]; });
  order.resize(count);
  double sum = 0;
  for (const std::size_t i : order) sum += std::exp(scores[i]);
  std::map<std::size_t, double> shares;
  for (const std::size_t i : order) shares[i] = std::exp(scores[i]) / sum;
  return shares;
}

/// One layer's keys and values, and how a query reads them.
struct KeysAndValues {
  std::vector<Vector> keys, values;
  std::size_t head_size = 8;
  double scale = 1 / std::sqrt(8.0);
  std::size_t window = SIZE_MAX;
  /// For each head, a score that takes a share and adds nothing.
  Vector sinks;

  void add(const Vector& key, const Vector& value) {
    keys.push_back(key);
    values.push_back(value);
  }

  Vector read(const Vector& query) const {
    Vector result(query.size());
    for (std::size_t head = 0; head < query.size() / head_size; ++head) {
      const std::size_t shared = head / (query.size() / keys[0].size());
      double total = sinks.size() != 0 ? std::exp(sinks[head]) : 0;
      Vector sum(head_size);
      for (std::size_t t = keys.size() - std::min(window, keys.size()); t < keys.size(); ++t) {
        const double share =
            std::exp(scale * dot(piece(query, head, head_size), piece(keys[t], shared, head_size)));
        total += share;
        sum += share * piece(values[t], shared, head_size);
      }
      result[std::slice(head * head_size, head_size, 1)] = sum / total;
    }
    return result;
  }
};

/// x times the transpose of a matrix, given row after row.
inline Vector product(const Vector& x, const Vector& matrix) {
  Vector result(matrix.size() / x.size());
  for (std::size_t i = 0; i < result.size(); ++i) result[i] = dot(x, piece(matrix, i, x.size()));
  return result;
}

class Weights {
 public:
  Vector get(const std::string& name, const Shape& shape) {
    const Tensor tensor = tensors.contains(name) ? tensors.at(name) : tensors.add(name, shape);
    Vector result(static_cast<std::size_t>(tensor.size()));
    std::ranges::copy(tensor.span<float>(), std::begin(result));
    return result;
  }

  /// Of a table with 32 columns.
  Vector row(const std::string& name, std::int64_t rows, std::int64_t i) {
    return piece(get(name + ".weight", {rows, 32}), static_cast<std::size_t>(i), 32);
  }
  Vector dense(const Vector& x, const std::string& name, std::int64_t outputs) {
    return product(x, get(name + ".weight", {outputs, std::ssize(x)}));
  }
  Vector biased(const Vector& x, const std::string& name, std::int64_t outputs) {
    const Vector y = dense(x, name, outputs);
    return y + get(name + ".bias", {outputs});
  }

  /// RMSNorm of each piece of `size`.
  Vector norm(const Vector& x, const std::string& name, std::size_t size = 32) {
    const Vector weight = get(name + ".weight", {static_cast<std::int64_t>(size)}) + norm_offset;
    Vector result = normalized(x, size);
    for (std::size_t i = 0; i < x.size(); ++i) result[i] *= weight[i % size];
    return result;
  }

  Vector mlp(const Vector& x, const std::string& name, Vector (*activation)(const Vector&)) {
    const Vector gate = activation(dense(x, name + ".gate_proj", 64));
    return dense(gate * dense(x, name + ".up_proj", 64), name + ".down_proj", 32);
  }

  /// A checkpoint of these weights. `own` has what the config holds beside the usual sizes.
  TinyModel checkpoint(const std::string& own) const {
    return TinyModel(
        [&](nlohmann::json& config, NamedTensors& all) {
          config.update({{"head_dim", 8}, {"rms_norm_eps", 1e-6}});
          config.update(nlohmann::json::parse(own));
          all = tensors;
        },
        {.width = 32, .inner = 64});
  }

  NamedTensors tensors;
  double norm_offset = 0;
};

inline auto is_close_to(const Vector& expected) {
  return Pointwise(DoubleNear(1e-4), std::vector(std::begin(expected), std::end(expected)));
}

}  // namespace anybit::llm::formula
