// What an adapter does to a module's output. It runs beside the weights, unmerged.
#pragma once

#include "anybit/runtime/registry.hpp"
#include "io/adapter.hpp"

namespace anybit::llm {

/// y + scale · (b · narrow + bias), where `narrow` is a · x.
ir::ValueId add_lora(ir::Graph& graph, ir::ValueId y, ir::ValueId narrow, const io::Lora& lora);

/// What DoRA multiplies each output by: its magnitude over the length of its row of
/// weight + scale · b · a. `weight` is f32[outputs, inputs].
Tensor dora_factors(const Registry& registry, const Tensor& weight, const io::Lora& lora);

}  // namespace anybit::llm
