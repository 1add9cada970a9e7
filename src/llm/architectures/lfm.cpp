// Liquid's hybrids: most mixers are a short convolution between two gates.
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

constexpr Names kLfm3Names{.last_norm = "embedding_norm",
                           .before_mixer = "operator_norm",
                           .before_feed_forward = "ffn_norm",
                           .gate = "w1",
                           .up = "w3",
                           .down = "w2",
                           .eps_key = "norm_eps",
                           .activation_key = ""};

void set_lfm_defaults(Config& config, std::string_view own) {
  config.set_defaults(
      concat(R"({"max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6,
      "tie_word_embeddings": )",
             config["tie_embedding"].boolean(true) ? "true, " : "false, ", own, "}"));
}

ValueId gated_convolution(Decoder& d, ValueId h, std::int64_t layer) {
  const std::string name = d.name_of(layer) + "conv.";
  const bool bias = d.config["conv_bias"].boolean(false);
  const ValueId three = d.b.linear(h, {name + "in_proj", 3 * d.width, bias});
  const auto part = [&](std::int64_t i) { return d.slice(three, i * d.width, d.width); };
  const ValueId first_gate = part(0);
  h = d.convolution(d.product(first_gate, part(2)), name + "conv",
                    d.config["conv_L_cache"].integer(1, 4096), bias);
  return d.b.linear(d.narrowed_if_last(d.product(part(1), h), layer),
                    {name + "out_proj", d.width, bias});
}

/// LFM2's config states a width that is then shrunk and rounded.
std::int64_t adjusted_width(const Config& config) {
  std::int64_t width = config.size("block_ff_dim", config.size("intermediate_size", 12288));
  if (!config["block_auto_adjust_ff_dim"].boolean(true)) return width;
  width = 2 * width / 3;
  if (!config["block_ffn_dim_multiplier"]) return width;
  const double multiplied =
      config["block_ffn_dim_multiplier"].number() * static_cast<double>(width);
  if (!(multiplied >= 1 && multiplied <= 0x1p24))
    config["block_ffn_dim_multiplier"].reject("about 1");
  const std::int64_t multiple = config.size("block_multiple_of", 256);
  return ceil_div(static_cast<std::int64_t>(multiplied), multiple) * multiple;
}

void build_any_lfm2(ModelBuilder& b, bool has_experts) {
  Config& config = b.config();
  set_lfm_defaults(config,
                   R"("num_key_value_heads": 8, "conv_L_cache": 3, "block_ffn_dim_multiplier": 1,
      "norm_topk_prob": true)");
  Names names = kLfm3Names;
  names.output = "out_proj";
  names.q_norm = "q_layernorm";
  names.k_norm = "k_layernorm";
  Decoder d(b, names);
  AttentionStyle style = d.usual_attention();
  style.qk_norm = true;

  const auto mixer = [&](ValueId h, std::int64_t layer) {
    const io::Json type = d.item_of("layer_types", layer);
    if (type) type.refuse_unless_one_of({"conv", "full_attention"});
    const io::Json listed = config["full_attn_idxs"];
    const auto is_this = [&](const io::Json& one) { return one.integer(0, 4096) == layer; };
    const bool attends = type ? !equal_ignoring_case(type.string(), "conv")
                              : !listed || std::ranges::any_of(listed.items(), is_this);
    return attends ? d.attention(h, layer, style) : gated_convolution(d, h, layer);
  };
  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "feed_forward";
    if (!has_experts) return d.mlp(h, name, adjusted_width(config));
    if (layer < config["num_dense_layers"].integer(0, 4096, 2))
      return d.mlp(h, name, config.size("intermediate_size"));
    const ExpertStyle experts{config.size("num_experts", 32),
                              config.size("moe_intermediate_size", 1792),
                              {.slots = config.size("num_experts_per_tok", 4), .eps = 1e-6F}};
    const ValueId bias = config["use_expert_bias"].boolean(true)
                             ? b.weights().vector(name + ".expert_bias", experts.count)
                             : ValueId{};
    return d.experts_by_sigmoid(h, d.router(h, name + ".gate", experts.count), bias,
                                name + ".experts", experts);
  };
  d.finish(d.stack(b.token_rows(d.tokens), mixer, feed_forward));
}

}  // namespace

void build_lfm2(ModelBuilder& b) { build_any_lfm2(b, false); }
void build_lfm2_moe(ModelBuilder& b) { build_any_lfm2(b, true); }

void build_lfm3(ModelBuilder& b) {
  Config& config = b.config();
  set_lfm_defaults(
      config,
      R"("num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7, "sliding_window": 256,
      "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5}})");
  b.weights().allow_other_name("self_attn.g_proj", "self_attn.gate_proj");
  RopeSettings rope(config, false);
  // The first checkpoints say "default", and their own code and llama.cpp turn them so.
  if (rope.type == "default" && rope.rotated_share.number(1) != 1) rope.type = "proportional";
  Decoder d(b, rope, kLfm3Names);
  if (config["use_sandwich_norm"].boolean(true)) {
    d.names.after_mixer = "post_operator_norm";
    d.names.after_feed_forward = "post_ffn_norm";
  }
  AttentionStyle full = d.usual_attention();
  full.qkv_bias = full.output_bias = config["attention_bias"].boolean(false);
  full.qk_norm = full.gates_whole_heads = true;
  if (config["use_attention_gate"].boolean(true)) full.gate = "g_proj";
  AttentionStyle sliding = full;
  sliding.rotation = d.rotation(RopeSettings(config, true), full.head_size);
  sliding.window = config.size("sliding_window", 0);

  const auto mixer = [&](ValueId h, std::int64_t layer) {
    const io::Json type = d.item_of("layer_types", layer);
    if (type ? equal_ignoring_case(type.string(), "conv") : layer % 2 == 1 || layer == 0)
      return gated_convolution(d, h, layer);
    return d.attention(h, layer, d.slides(layer, layer % 4 == 0) ? sliding : full);
  };
  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    return d.mlp(h, d.name_of(layer) + "feed_forward", config.size("intermediate_size"));
  };
  d.finish(d.stack(b.token_rows(d.tokens), mixer, feed_forward));
}

}  // namespace anybit::llm
