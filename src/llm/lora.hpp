// What an adapter does to a module's output. It runs beside the weights, unmerged.
#pragma once

#include "anybit/runtime/registry.hpp"
#include "io/adapter.hpp"

namespace anybit::llm {

/// y + scale · (b · a · x + bias)
ir::ValueId add_lora(ir::Graph& graph, ir::ValueId y, ir::ValueId x, const io::Lora& lora);

/// weight + scale · b · a, in f32. Throws Unsupported, with the module's name, for a DoRA or a
/// bias.
ir::ValueId with_lora_merged(ir::Graph& graph, ir::ValueId weight, const io::Lora& lora,
                             const std::string& module);

/// What DoRA multiplies each output by: its magnitude over the length of its row of
/// weight + scale · b · a. `weight` is f32[outputs, inputs].
Tensor dora_factors(const Registry& registry, const Tensor& weight, const io::Lora& lora);

/// Several adapters' changes to one module, as `ops::AddLora` takes them. Lesser ranks are padded
/// with zeros, which changes no bit.
struct LoraStack {
  Tensor a, b;
  /// If any is a DoRA, f32[1 + adapters, outputs]. The first row is for no adapter.
  Tensor factors;
};
/// `weight` gives the module's, as `dora_factors` takes it.
LoraStack stack_loras(const Registry& registry, std::span<const std::optional<io::Lora>> loras,
                      const Shape& shape, FunctionRef<Tensor()> weight);

inline constexpr const char* kOnlyLinearLayers =
    "an adapter that is chosen by name can only add low-rank matrices to this model's linear "
    "layers. One that does more can be the model's own adapter";

}  // namespace anybit::llm
