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

void run(const ops::Identity& /*op*/, In<ops::Identity> in, const Tensor& out) {
  std::copy_n(in.x.raw(), in.x.bytes(), out.raw());
}

void run(const ops::Cast& op, In<ops::Cast> in, const Tensor& out) {
  // Not by way of double, which cannot hold every i64.
  visit_dtype(in.x.dtype(), [&]<class From>(From /*type*/) {
    visit_dtype(op.dtype, [&]<class To>(To /*type*/) {
      const std::span<From> x = in.x.span<From>();
      std::transform(x.begin(), x.end(), out.data<To>(), convert<To, From>);
    });
  });
}

void run(const ops::Relu& /*op*/, In<ops::Relu> in, const Tensor& out) {
  map(in.x, out, [](double x) { return x < 0 ? 0 : x; });
}

void run(const ops::Silu& /*op*/, In<ops::Silu> in, const Tensor& out) {
  map(in.x, out, [](double x) { return x / (1 + std::exp(-x)); });
}

void run(const ops::Gelu& op, In<ops::Gelu> in, const Tensor& out) {
  map(in.x, out, [&](double x) {
    if (!op.tanh_approximation) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  });
}

void run(const ops::Add& /*op*/, In<ops::Add> in, const Tensor& out) {
  for (std::int64_t i = 0; i < out.size(); ++i) store(out, i, load(in.a, i) + load(in.b, i));
}

void run(const ops::Mul& /*op*/, In<ops::Mul> in, const Tensor& out) {
  for (std::int64_t i = 0; i < out.size(); ++i) store(out, i, load(in.a, i) * load(in.b, i));
}

void run(const ops::Div& /*op*/, In<ops::Div> in, const Tensor& out) {
  for (std::int64_t i = 0; i < out.size(); ++i) store(out, i, load(in.a, i) / load(in.b, i));
}

void run(const ops::Sigmoid& /*op*/, In<ops::Sigmoid> in, const Tensor& out) {
  map(in.x, out, [](double x) { return 1 / (1 + std::exp(-x)); });
}

void run(const ops::SignedRoot& /*op*/, In<ops::SignedRoot> in, const Tensor& out) {
  map(in.x, out, [](double x) { return std::copysign(std::sqrt(std::fabs(x)), x); });
}

void run(const ops::SoftCap& op, In<ops::SoftCap> in, const Tensor& out) {
  map(in.x, out, [&](double x) { return op.cap * std::tanh(x / op.cap); });
}

void run(const ops::Clamp& op, In<ops::Clamp> in, const Tensor& out) {
  map(in.x, out, [&](double x) { return x > op.most ? op.most : x < op.least ? op.least : x; });
}

void run(const ops::ClampedSwiglu& op, In<ops::ClampedSwiglu> in, const Tensor& out) {
  const double limit = op.limit;
  const auto at_most_limit = [&](double x) { return x > limit ? limit : x; };  // NaN stays.
  for (std::int64_t i = 0; i < out.size(); ++i) {
    const double gate = at_most_limit(load(in.a, i));
    const double up = -at_most_limit(-at_most_limit(load(in.b, i)));
    store(out, i, gate / (1 + std::exp(-op.alpha * gate)) * (up + 1));
  }
}

}  // namespace anybit::reference
