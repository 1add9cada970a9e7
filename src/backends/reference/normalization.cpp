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

void run(const ops::Softmax& op, Tensors in, Tensors out) {
  const Tensor& x = in[0];
  const auto [outer, length, inner] = op.extents(x.shape());
  for (std::int64_t line = 0; line < outer * inner; ++line) {
    const std::int64_t first = line / inner * length * inner + line % inner;
    const std::int64_t last = first + length * inner;
    double largest = -HUGE_VAL;
    for (std::int64_t i = first; i < last; i += inner) largest = max_or_nan(largest, load(x, i));
    double sum = 0;
    for (std::int64_t i = first; i < last; i += inner) sum += std::exp(load(x, i) - largest);
    for (std::int64_t i = first; i < last; i += inner) {
      store(out[0], i, std::exp(load(x, i) - largest) / sum);
    }
  }
}

void run(const ops::RmsNorm& op, Tensors in, Tensors out) {
  normalize(in[0], in[1], Tensor(), /*centre=*/false, op.eps, out[0]);
}

void run(const ops::LayerNorm& op, Tensors in, Tensors out) {
  normalize(in[0], in[1], in[2], /*centre=*/true, op.eps, out[0]);
}

void run(const ops::ScaleColumns& /*op*/, Tensors in, Tensors out) {
  for (std::int64_t i = 0; i < in[0].size(); ++i) {
    const std::int64_t column = i % in[1].size();
    const double bias = in[2].defined() ? load(in[2], column) : 0;
    store(out[0], i, load(in[0], i) * load(in[1], column) + bias);
  }
}

}  // namespace anybit::reference
