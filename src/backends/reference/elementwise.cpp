#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

template <class Function>
void map(const Tensor& x, const Tensor& out, const Function& function) {
  for (std::int64_t i = 0; i < x.size(); ++i) store(out, i, function(load(x, i)));
}

}  // namespace

void run(const ops::Identity& /*op*/, Tensors in, Tensors out) {
  std::copy_n(in[0].raw(), in[0].bytes(), out[0].raw());
}

void run(const ops::Cast& op, Tensors in, Tensors out) {
  // Not by way of double, which cannot hold every i64.
  visit_dtype(in[0].dtype(), [&]<class From>(From /*type*/) {
    visit_dtype(op.dtype, [&]<class To>(To /*type*/) {
      const std::span<From> x = in[0].span<From>();
      std::transform(x.begin(), x.end(), out[0].data<To>(), convert<To, From>);
    });
  });
}

void run(const ops::Relu& /*op*/, Tensors in, Tensors out) {
  map(in[0], out[0], [](double x) { return x < 0 ? 0 : x; });
}

void run(const ops::Silu& /*op*/, Tensors in, Tensors out) {
  map(in[0], out[0], [](double x) { return x / (1 + std::exp(-x)); });
}

void run(const ops::Gelu& op, Tensors in, Tensors out) {
  map(in[0], out[0], [&](double x) {
    if (!op.tanh_approximation) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  });
}

void run(const ops::Add& /*op*/, Tensors in, Tensors out) {
  for (std::int64_t i = 0; i < out[0].size(); ++i)
    store(out[0], i, load(in[0], i) + load(in[1], i));
}

void run(const ops::Mul& /*op*/, Tensors in, Tensors out) {
  for (std::int64_t i = 0; i < out[0].size(); ++i)
    store(out[0], i, load(in[0], i) * load(in[1], i));
}

}  // namespace anybit::reference
