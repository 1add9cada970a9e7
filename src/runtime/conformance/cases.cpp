#include "runtime/conformance/cases.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"
#include "runtime/run_once.hpp"

namespace anybit::conformance {

// The standard distributions differ between libraries, and a seed must mean the same everywhere.
Tensor Cases::normal(DType dtype, const Shape& shape, double deviation) {
  Tensor result = Tensor::empty(dtype, shape);
  for (std::int64_t i = 0; i < result.size(); ++i) {
    double sum = 0;
    const std::uint64_t bits = random_();
    for (int part = 0; part < 3; ++part)
      sum += static_cast<double>((bits >> (21 * part)) & 0x1FFFFF) * 0x1p-20 - 1;
    store(result, i, sum * deviation * 0.999);  // Not a power of two, so that all bits are in use.
  }
  return result;
}

Tensor Cases::uniform(DType dtype, const Shape& shape, std::int64_t least, std::int64_t most) {
  Tensor result = Tensor::empty(dtype, shape);
  const auto count = static_cast<std::uint64_t>(most - least + 1);
  for (std::int64_t i = 0; i < result.size(); ++i) {
    store(result, i, static_cast<double>(least + static_cast<std::int64_t>(random_() % count)));
  }
  return result;
}

Tensor Cases::values(DType dtype, const std::vector<double>& elements) {
  Tensor result = Tensor::empty(dtype, {std::ssize(elements)});
  std::int64_t i = 0;
  for (const double element : elements) store(result, i++, element);
  return result;
}

std::vector<Tensor> Cases::compute(const ops::Op& op, const std::vector<Tensor>& inputs) const {
  return run_once(ir::Node(op), inputs, {},
                  [&](InputTypes) -> const Backend& { return reference_; });
}

Tensor hard_blocks(Cases& cases, DType dtype) {
  Tensor x = cases.normal(dtype, {6, 64});
  for (std::int64_t i = 0; i < 64; ++i) {
    store(x, i, 0);
    store(x, 64 + i, load(x, 64 + i) * 1e-39);
    store(x, 128 + i, load(x, 128 + i) * 1e4);
  }
  store(x, 200, NAN);
  store(x, 300, -HUGE_VAL);
  return x;
}

Slack product_slack(const Tensor& x, const Tensor& weight, Precision precision,
                    double error_per_term) {
  return [=](std::size_t, std::int64_t index, double expected) {
    constexpr std::int64_t kChunk = 64;
    const std::int64_t width = weight.shape()[0];
    const std::int64_t depth = weight.shape()[1];
    double terms = std::fabs(expected);
    double rounded = 0;
    for (std::int64_t first = 0; first < depth; first += kChunk) {
      double x_sum = 0;
      double x_max = 0x1p-110;
      double w_sum = 0;
      double w_max = 0;
      for (std::int64_t k = first; k < std::min(first + kChunk, depth); ++k) {
        const double a = std::fabs(load(x, index / width * depth + k));
        const double b = std::fabs(load(weight, index % width * depth + k));
        terms += a * b;
        x_sum += a;
        w_sum += b;
        x_max = std::max(x_max, a);
        w_max = std::max(w_max, b);
      }
      // A chunk's largest weight stands in for its block's absmax, with a margin for large blocks.
      rounded += precision == Precision::fastest
                     ? x_max * w_sum / 254 + w_max * x_sum / 127
                     : x_max * w_sum * 0x1p-14 + w_max * x_sum * 0x1p-11;
    }
    return error_per_term * terms + (precision == Precision::exact ? 0 : rounded);
  };
}

}  // namespace anybit::conformance
