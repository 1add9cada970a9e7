// One projection of all the experts of a layer, however a checkpoint lays them out.
#pragma once

#include "io/checkpoint.hpp"
#include "io/quantized/layer.hpp"

namespace anybit::io {

enum class Projection : std::uint8_t { gate, up, down };
constexpr std::array<std::string_view, 3> names_of(Projection /*any*/) {
  return {"gate_proj", "up_proj", "down_proj"};
}

struct ExpertLayer {
  /// The module of all experts, such as "model.layers.0.mlp.experts".
  std::string name;
  Projection projection;
  std::int64_t count;
  /// Of one expert, as [outputs, inputs].
  Shape shape;
  /// As gpt-oss has them: with biases, gate and up in turns, and floats as [inputs, outputs].
  bool like_gpt_oss = false;
};

/// The matrices of neighbouring experts that are stored alike, one below the other.
struct ExpertStack {
  std::int64_t first, count;
  QuantizedLayer layer;
};

/// Together they hold every expert. Usually one does.
std::vector<ExpertStack> read_experts(const Checkpoint& checkpoint, const ExpertLayer& layer);
/// f32[count · outputs]
Tensor read_expert_biases(const Checkpoint& checkpoint, const ExpertLayer& layer);

}  // namespace anybit::io
