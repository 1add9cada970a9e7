#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

/// Attention has sinks, and a short window in every other layer. Each feed-forward is a mixture.
void build_gpt_oss(ModelBuilder& b) {
  Config& config = b.config();
  config.set_defaults(R"({"max_position_embeddings": 131072, "num_key_value_heads": 8,
      "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
      "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                          "original_max_position_embeddings": 4096}})");
  Decoder d(b);
  AttentionStyle style = d.usual_attention();
  style.qkv_bias = style.output_bias = config["attention_bias"].boolean(true);
  style.sinks = true;
  const auto attention = [&](std::int64_t layer) {
    style.window = d.window_of(layer, layer % 2 == 0);
    return style;
  };

  const ExpertStyle experts{
      .count = config.size("num_local_experts", config.size("num_experts", 128)),
      .inner = config.size("intermediate_size"),
      .choice = {config.size("num_experts_per_tok", 4)},
      .gpt_oss = ops::ClampedSwiglu{.alpha = positive(config["swiglu_alpha"], 1.702),
                                    .limit = positive(config["swiglu_limit"], 7)}};
  d.build_like_llama(attention, [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "mlp.";
    const ValueId scores = d.router(h, name + "router", experts.count, /*bias=*/true);
    return d.experts(h, scores, name + "experts", experts);
  });
}

}  // namespace anybit::llm
