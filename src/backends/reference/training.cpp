#include <cmath>
#include <numbers>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

/// Every activation is x times a share of it that passes.
struct Share {
  double value, slope;
};

Share share_of(Activation activation, double x) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  const auto sigmoid = [](double u, double slope_of_u) {
    const double value = 1 / (1 + std::exp(-u));
    return Share{value, value * (1 - value) * slope_of_u};
  };
  constexpr double kScale = 2 * sqrt2 * inv_sqrtpi;  // (1 + tanh u) / 2 = sigmoid(2 u)
  switch (activation) {
    case Activation::relu:
      return {x > 0 ? 1.0 : 0.0, 0};
    case Activation::silu:
      return sigmoid(x, 1);
    case Activation::gelu:
      return {std::erfc(-x / sqrt2) / 2, std::exp(-x * x / 2) * inv_sqrtpi / sqrt2};
    case Activation::gelu_tanh:
      return sigmoid(kScale * (x + 0.044715 * x * x * x), kScale * (1 + 3 * 0.044715 * x * x));
    case Activation::none:
      break;
  }
  return {1, 0};
}

/// Element (i, j) of a matrix, or of its transpose.
auto plain(const Tensor& x) {
  return [&](std::int64_t i, std::int64_t j) { return load(x, i * x.shape().columns() + j); };
}
auto transposed(const Tensor& x) {
  return [&](std::int64_t i, std::int64_t j) { return plain(x)(j, i); };
}

/// out = left · right + base, where the base may be undefined.
void multiply(const auto& left, const auto& right, std::int64_t depth, const Tensor& out,
              const Tensor& base = {}) {
  const std::int64_t width = out.shape().columns();
  for (std::int64_t i = 0; i < out.size(); ++i) {
    double sum = 0;
    for (std::int64_t k = 0; k < depth; ++k) sum += left(i / width, k) * right(k, i % width);
    store(out, i, sum + (base.defined() ? load(base, i) : 0));
  }
}

}  // namespace

void run(const ops::RmsNormBackward& op, In<ops::RmsNormBackward> in, const Tensor& out) {
  const std::int64_t width = in.x.shape().columns();
  for (std::int64_t row = 0; row < in.x.size(); row += width) {
    const auto x = [&](std::int64_t i) { return load(in.x, row + i); };
    const auto g = [&](std::int64_t i) { return load(in.grad, row + i) * load(in.weight, i); };
    double mean_square = op.eps;
    double mean_product = 0;
    for (std::int64_t i = 0; i < width; ++i) {
      mean_square += x(i) * x(i) / static_cast<double>(width);
      mean_product += g(i) * x(i) / static_cast<double>(width);
    }
    for (std::int64_t i = 0; i < width; ++i)
      store(out, row + i, (g(i) - x(i) * mean_product / mean_square) / std::sqrt(mean_square));
  }
}

void run(const ops::Gate& op, In<ops::Gate> in, const Tensor& out) {
  for (std::int64_t i = 0; i < out.size(); ++i) {
    const double a = load(in.a, i);
    store(out, i, a * share_of(op.activation, a).value * load(in.b, i));
  }
}

void run(const ops::GateBackward& op, In<ops::GateBackward> in, Out<ops::GateBackward> out) {
  for (std::int64_t i = 0; i < in.grad.size(); ++i) {
    const double a = load(in.a, i);
    const Share share = share_of(op.activation, a);
    store(out.for_a, i, load(in.grad, i) * load(in.b, i) * (share.value + a * share.slope));
    store(out.for_b, i, load(in.grad, i) * a * share.value);
  }
}

void run(const ops::AddLoraBackward& /*op*/, In<ops::AddLoraBackward> in,
         Out<ops::AddLoraBackward> out) {
  const std::int64_t rows = in.x.shape().rows();
  const std::int64_t rank = in.a.shape()[0];
  const Tensor narrow = Tensor::empty(DType::f32, {rows, rank});
  const Tensor for_narrow = Tensor::empty(narrow.type());
  multiply(plain(in.x), transposed(in.a), in.a.shape()[1], narrow);
  multiply(plain(in.grad), plain(in.b), in.b.shape()[0], for_narrow);
  multiply(plain(for_narrow), plain(in.a), rank, out.for_x, in.so_far);
  multiply(transposed(for_narrow), plain(in.x), rows, out.for_a);
  multiply(transposed(in.grad), plain(narrow), rows, out.for_b);
}

void run(const ops::CrossEntropy& op, In<ops::CrossEntropy> in, const Tensor& out) {
  const std::int64_t width = in.logits.shape()[1];
  const double cap = op.cap;
  for (std::int64_t row = 0; row < out.size(); ++row) {
    const auto z = [&](std::int64_t i) {
      const double logit = load(in.logits, row * width + i);
      return cap == 0 ? logit : cap * std::tanh(logit / cap);
    };
    double largest = -HUGE_VAL;
    for (std::int64_t i = 0; i < width; ++i) largest = max_or_nan(largest, z(i));
    double sum = 0;
    for (std::int64_t i = 0; i < width; ++i) sum += std::exp(z(i) - largest);

    const std::int64_t label = in.labels.data<std::int64_t>()[row];
    store(out, row, std::log(sum) + largest - z(label));
    for (std::int64_t i = 0; i < width; ++i) {
      const double for_z = std::exp(z(i) - largest) / sum - (i == label ? 1 : 0);
      store(in.logits, row * width + i, cap == 0 ? for_z : for_z * (1 - std::pow(z(i) / cap, 2)));
    }
  }
}

}  // namespace anybit::reference
