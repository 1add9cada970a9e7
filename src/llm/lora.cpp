#include "llm/lora.hpp"

#include <cmath>

#include "core/elements.hpp"

namespace anybit::llm {
namespace {

/// x · factor, in float32.
Tensor scaled(const Tensor& x, double factor) {
  Tensor result = Tensor::empty(DType::f32, x.shape());
  for (std::int64_t i = 0; i < x.size(); ++i) store(result, i, load(x, i) * factor);
  return result;
}

}  // namespace

ir::ValueId add_lora(ir::Graph& graph, ir::ValueId y, ir::ValueId narrow, const io::Lora& lora) {
  const ir::ValueId b = graph.constant(scaled(lora.b, lora.scale));
  const ir::ValueId bias =
      lora.bias.defined() ? graph.constant(scaled(lora.bias, lora.scale)) : ir::ValueId{};
  return graph.add(ops::Add{}, {y, graph.add(ops::Linear{}, {narrow, b, bias})});
}

Tensor dora_factors(const Registry& registry, const Tensor& weight, const io::Lora& lora) {
  const Tensor change =
      registry.run(ops::Matmul{}, std::array{scaled(lora.b, lora.scale), scaled(lora.a, 1)})[0];
  const Tensor adapted = registry.run(ops::Add{}, std::array{weight, change})[0];
  Tensor factors = Tensor::empty(DType::f32, lora.magnitude.shape());
  for (std::int64_t row = 0; row < factors.size(); ++row) {
    double squares = 0;
    for (const double value : adapted.slice(row, 1).span<float>()) squares += value * value;
    store(factors, row, load(lora.magnitude, row) / std::sqrt(squares));
  }
  return factors;
}

}  // namespace anybit::llm
