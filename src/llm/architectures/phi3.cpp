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
  Decoder d(b, rope, {.qkv = "qkv_proj"});
  AttentionStyle style = d.usual_attention();
  style.window = config.size("sliding_window", 0);
  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "mlp.";
    return d.fused_mlp(h, name + "gate_up_proj", name + "down_proj",
                       config.size("intermediate_size"));
  };
  d.build_like_llama([&](std::int64_t /*layer*/) { return style; }, feed_forward);
}

}  // namespace anybit::llm
