#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

/// Llama, with Q, K and V in one matrix, and gate and up in another.
void build_phi3(ModelBuilder& b) {
  Config& config = b.config();
  config.set_defaults(R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
      "original_max_position_embeddings": 4096})");
  for (const char* key : {"attention_bias", "mlp_bias", "lm_head_bias"}) config.refuse_if_set(key);
  RopeSettings rope(config);
  rope.may_be_partial = true;
  if (rope.type == "su" || rope.type == "yarn") rope.type = "longrope";  // Its first two names.
  Decoder d(b, rope);
  AttentionStyle style = d.usual_attention();
  style.fused = true;
  style.window = config.size("sliding_window", 0);

  const std::int64_t inner = config.size("intermediate_size");
  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "mlp.";
    const ValueId both = b.linear(h, {name + "gate_up_proj", 2 * inner});
    const ValueId gate = b.add(ops::Slice{.first = 0, .count = inner}, {both});
    const ValueId up = b.add(ops::Slice{.first = inner, .count = inner}, {both});
    return b.linear(d.gated(gate, up), {name + "down_proj", d.width});
  };
  d.build_like_llama([&](std::int64_t /*layer*/) { return style; }, feed_forward);
}

}  // namespace anybit::llm
