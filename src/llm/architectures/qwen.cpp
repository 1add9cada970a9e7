#include "llm/architectures/qwen.hpp"
#include "llm/architectures/architectures.hpp"

namespace anybit::llm {
namespace {

constexpr const char* kQwenDefaults = R"("max_position_embeddings": 32768)";
constexpr const char* kQwenVlDefaults = R"("max_position_embeddings": 128000, "rope_theta": 5e5)";

AttentionStyle qwen_attention(Decoder& d, int generation) {
  for (const char* key : {"mlp_bias", "use_mrope", "dual_chunk_attention_config"})
    d.config.refuse_if_set(key);
  AttentionStyle style = d.usual_attention();
  style.qk_norm = generation == 3;
  style.output_bias = generation == 3 && d.config["attention_bias"].boolean(false);
  style.qkv_bias = generation == 2 || style.output_bias;
  return style;
}

void build_dense_qwen(ModelBuilder& b, int generation, std::string_view defaults) {
  Config& config = b.config();
  config.set_defaults(concat("{", defaults, R"(, "num_key_value_heads": 32,
      "use_sliding_window": false, "sliding_window": 4096, "head_dim": )",
                             generation == 3 ? "128}" : "null}"));
  Decoder d(b);
  AttentionStyle style = qwen_attention(d, generation);
  d.build_like_llama([&](std::int64_t layer) {
    const bool late = layer >= config["max_window_layers"].integer(0, INT32_MAX, 28);
    style.window = d.window_of(layer, late && config["use_sliding_window"].boolean(false));
    return style;
  });
}

void build_qwen_mixture(ModelBuilder& b, std::string_view defaults,
                        bool always_normalizes = false) {
  Config& config = b.config();
  config.set_defaults(concat("{", defaults, "}"));
  Decoder d(b);
  AttentionStyle style = qwen_attention(d, 3);
  if (config["use_sliding_window"].boolean(false)) style.window = config.size("sliding_window", 0);
  const ExpertStyle experts{
      config.size(config["num_local_experts"] ? "num_local_experts" : "num_experts"),
      config.size("moe_intermediate_size"),
      {config.size("num_experts_per_tok"),
       always_normalizes || config["norm_topk_prob"].boolean(false)}};

  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "mlp";
    if (is_dense_in_qwen(config, layer)) return d.mlp(h, name, config.size("intermediate_size"));
    return d.experts(h, d.router(h, name + ".gate", experts.count), name + ".experts", experts);
  };
  d.build_like_llama([&](std::int64_t /*layer*/) { return style; }, feed_forward);
}

}  // namespace

bool is_dense_in_qwen(const Config& config, std::int64_t layer) {
  const auto is_this = [&](const io::Json& listed) { return listed.integer(0, 4096) == layer; };
  return (layer + 1) % config.size("decoder_sparse_step", 1) != 0 ||
         std::ranges::any_of(config["mlp_only_layers"].items(), is_this);
}

void build_qwen2(ModelBuilder& b) { build_dense_qwen(b, 2, kQwenDefaults); }
void build_qwen3(ModelBuilder& b) { build_dense_qwen(b, 3, kQwenDefaults); }

void build_qwen3_vl(ModelBuilder& b) { build_dense_qwen(b, 3, kQwenVlDefaults); }

void build_qwen3_moe(ModelBuilder& b) {
  build_qwen_mixture(b, concat(kQwenDefaults, R"(, "num_key_value_heads": 4,
      "sliding_window": 4096, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8)"));
}

void build_qwen3_vl_moe(ModelBuilder& b) {
  build_qwen_mixture(b, concat(kQwenVlDefaults, R"(, "num_key_value_heads": 16,
      "moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4)"),
                     true);
}

}  // namespace anybit::llm
