#include <cmath>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

/// RMS normalization is layer normalization that takes the mean to be zero and has no bias.
void normalize(const Tensor& x, const Tensor& weight, const Tensor& bias, bool centre, double eps,
               const Tensor& out) {
  const std::int64_t width = x.shape().columns();
  for (std::int64_t row = 0; row < x.size(); row += width) {
    double mean = 0;
    if (centre) {
      for (std::int64_t i = 0; i < width; ++i) mean += load(x, row + i);
      mean /= static_cast<double>(width);
    }
    double variance = 0;
    for (std::int64_t i = 0; i < width; ++i) variance += std::pow(load(x, row + i) - mean, 2);
    variance /= static_cast<double>(width);

    for (std::int64_t i = 0; i < width; ++i) {
      const double normalized = (load(x, row + i) - mean) / std::sqrt(variance + eps);
      store(out, row + i, normalized * load(weight, i) + (bias.defined() ? load(bias, i) : 0));
    }
  }
}

}  // namespace

void run(const ops::Softmax& op, In<ops::Softmax> in, const Tensor& out) {
  const Tensor& x = in.x;
  const auto [outer, length, inner] = op.extents(x.shape());
  for (std::int64_t line = 0; line < outer * inner; ++line) {
    const std::int64_t first = line / inner * length * inner + line % inner;
    const std::int64_t last = first + length * inner;
    double largest = -HUGE_VAL;
    for (std::int64_t i = first; i < last; i += inner) largest = max_or_nan(largest, load(x, i));
    double sum = 0;
    for (std::int64_t i = first; i < last; i += inner) sum += std::exp(load(x, i) - largest);
    for (std::int64_t i = first; i < last; i += inner) {
      store(out, i, std::exp(load(x, i) - largest) / sum);
    }
  }
}

void run(const ops::RmsNorm& op, In<ops::RmsNorm> in, const Tensor& out) {
  normalize(in.x, in.weight, Tensor(), /*centre=*/false, op.eps, out);
}

void run(const ops::LayerNorm& op, In<ops::LayerNorm> in, const Tensor& out) {
  normalize(in.x, in.weight, in.bias, /*centre=*/true, op.eps, out);
}

void run(const ops::ScaleColumns& /*op*/, In<ops::ScaleColumns> in, const Tensor& out) {
  for (std::int64_t i = 0; i < in.x.size(); ++i) {
    const std::int64_t column = i % in.weight.size();
    const double bias = in.bias.defined() ? load(in.bias, column) : 0;
    store(out, i, load(in.x, i) * load(in.weight, column) + bias);
  }
}

}  // namespace anybit::reference
