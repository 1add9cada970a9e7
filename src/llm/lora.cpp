#include "llm/lora.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"
#include "core/text.hpp"

namespace anybit::llm {
namespace {

/// x · factor, in float32.
Tensor scaled(const Tensor& x, double factor) {
  Tensor result = Tensor::empty(DType::f32, x.shape());
  for (std::int64_t i = 0; i < x.size(); ++i) store(result, i, load(x, i) * factor);
  return result;
}

}  // namespace

ir::ValueId add_lora(ir::Graph& graph, ir::ValueId y, ir::ValueId x, const io::Lora& lora) {
  const auto constant = [&](const Tensor& matrix, double factor) {
    return graph.constant(scaled(matrix, factor));
  };
  y = graph.add(ops::AddLora{.single = true},
                {y, x, {}, constant(lora.a, 1), constant(lora.b, lora.scale)});
  if (!lora.bias.defined()) return y;
  const Tensor ones = Tensor::from(std::vector(static_cast<std::size_t>(lora.bias.size()), 1.0F));
  return graph.add(ops::ScaleColumns{}, {y, graph.constant(ones), constant(lora.bias, lora.scale)});
}

ir::ValueId with_lora_merged(ir::Graph& graph, ir::ValueId weight, const io::Lora& lora,
                             const std::string& module) {
  if (lora.magnitude.defined() || lora.bias.defined())
    throw Unsupported("the adapter has a DoRA or a bias for " + module +
                      ", which takes only plain LoRA");
  const ir::ValueId a = graph.add(ops::Cast{DType::f32}, {graph.constant(lora.a)});
  const ir::ValueId change =
      graph.add(ops::Matmul{}, {graph.constant(scaled(lora.b, lora.scale)), a});
  return graph.add(ops::Add{}, {graph.add(ops::Cast{DType::f32}, {weight}), change});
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

LoraStack stack_loras(const Registry& registry, std::span<const std::optional<io::Lora>> loras,
                      const Shape& shape, FunctionRef<Tensor()> weight) {
  const std::int64_t count = std::ssize(loras);
  std::int64_t most = 0;
  for (const auto& lora : loras) most = std::max(most, lora ? lora->a.shape()[0] : 0);
  LoraStack stack{Tensor::zeros(DType::f32, {count, most, shape[1]}),
                  Tensor::zeros(DType::f32, {count, shape[0], most})};
  for (std::int64_t j = 0; j < count; ++j) {
    const std::optional<io::Lora>& lora = loras[static_cast<std::size_t>(j)];
    if (!lora) continue;
    if (lora->bias.defined())
      throw Unsupported(concat("lora_bias is set, but ", kOnlyLinearLayers));
    const std::int64_t rank = lora->a.shape()[0];
    copy(scaled(lora->a, 1), stack.a.slice(j, 1).reshape({most, shape[1]}).slice(0, rank));
    for (std::int64_t i = 0; i < lora->b.size(); ++i)
      store(stack.b, (j * shape[0] + i / rank) * most + i % rank, load(lora->b, i) * lora->scale);
    if (!lora->magnitude.defined()) continue;
    if (!stack.factors.defined()) {
      stack.factors = Tensor::empty(DType::f32, {1 + count, shape[0]});
      std::ranges::fill(stack.factors.span<float>(), 1.0F);
    }
    copy(dora_factors(registry, weight(), *lora),
         stack.factors.slice(1 + j, 1).reshape({shape[0]}));
  }
  return stack;
}

}  // namespace anybit::llm
