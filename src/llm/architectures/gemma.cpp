// Gemma normalizes each branch before and after it. Most layers see only a window, and those have
// a rope of their own.
#include <numbers>

#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

void set_gemma_defaults(Config& config, std::string_view own) {
  config.set_defaults(concat("{", own, R"(, "hidden_size": 2304, "intermediate_size": 9216,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
      "max_position_embeddings": 131072, "hidden_activation": "gelu_pytorch_tanh",
      "tie_word_embeddings": true, "rope_theta": 1e6})"));
}

void finish_gemma(Decoder& d, ValueId x) {
  const io::Json cap = d.config["final_logit_softcapping"];
  d.b.head(d.norm(x, d.b.prefix() + "norm"), d.tokens, cap ? positive(cap) : 0);
}

/// The sizes that differ between Gemma 4's layers.
struct LayerSizes {
  LayerSizes(const Decoder& d, std::int64_t layer, bool slides) {
    const Config& config = d.config;
    const bool global = !slides && !config.has("per_layer_config");
    head_size = global ? config.size("global_head_dim", 512) : config.size("head_dim");
    kv_heads = config.size("num_key_value_heads");
    if (global && config["attention_k_eq_v"].boolean(false))
      kv_heads = config.size("num_global_key_value_heads", kv_heads);
    inner = config.size("intermediate_size");
    if (!config["per_layer_config"]) return;
    for (const auto& [number, own] : config["per_layer_config"].members()) {
      if (std::strtoll(number.c_str(), nullptr, 10) != layer) continue;
      for (const auto& [key, value] : own.members()) {
        if (key != "head_dim" && key != "num_key_value_heads" && key != "intermediate_size")
          value.refuse_if_set();
      }
      head_size = Config(own).size("head_dim", head_size);
      kv_heads = Config(own).size("num_key_value_heads", kv_heads);
      inner = Config(own).size("intermediate_size", inner);
    }
  }

  std::int64_t head_size, kv_heads, inner;
};

/// Each layer's own small embedding of the token, side by side, mixed with a projection of x.
ValueId embed_for_each_layer(Decoder& d, ValueId x, std::int64_t size) {
  ModelBuilder& b = d.b;
  const std::int64_t all = d.layers * size;
  const Shape table{d.config.size("vocab_size_per_layer_input", d.tokens.shape[0]), all};
  const ValueId own =
      b.embedding({b.prefix() + "embed_tokens_per_layer", table}, b.input(Input::tokens));
  ValueId h = b.linear(x, {b.prefix() + "per_layer_model_projection", all});
  h = d.norm_in_pieces(b.scaled(h, 1 / std::sqrt(d.width)), size,
                       b.prefix() + "per_layer_projection_norm");
  return b.scaled(d.sum(h, b.scaled(own, std::sqrt(size))), 1 / std::numbers::sqrt2);
}

/// It runs beside the dense feed-forward, and from the same x.
ValueId gemma4_experts(Decoder& d, ValueId x, const std::string& layer) {
  ModelBuilder& b = d.b;
  const std::int64_t count = d.config.size("num_experts");
  const ValueId scale =
      b.scaled(b.weights().vector(layer + "router.scale", d.width), 1 / std::sqrt(d.width));
  const ValueId scores =
      b.linear(b.add(ops::RmsNorm{d.eps}, {x, scale}),
               {.name = layer + "router.proj", .outputs = count, .stays_as_stored = true});
  const ExpertStyle style{count,
                          d.config.size("moe_intermediate_size"),
                          {d.config.size("top_k_experts")},
                          b.weights().vector(layer + "router.per_expert_scale", count)};
  const ValueId h = d.norm(x, layer + "pre_feedforward_layernorm_2");
  return d.norm(d.experts(h, scores, layer + "experts", style),
                layer + "post_feedforward_layernorm_2");
}

/// x times a tensor of one number.
ValueId times_stored(Decoder& d, ValueId x, const std::string& name) {
  const ValueId repeated =
      d.b.add(ops::GatherColumns{},
              {d.b.weights().vector(name, 1), d.b.constant(Tensor::zeros(DType::i32, {d.width}))});
  return d.b.add(ops::ScaleColumns{}, {x, repeated});
}

}  // namespace

void build_gemma3(ModelBuilder& b) {
  Config& config = b.config();
  set_gemma_defaults(config,
                     R"("vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096)");
  config.refuse_if_set("use_bidirectional_attention");
  Decoder d(b, RopeSettings(config, false));
  d.activation_key = "hidden_activation";
  d.norm_offset = config["norms_include_one"].boolean(false) ? 0 : 1;  // GGUF has added it.
  AttentionStyle full = d.usual_attention();
  full.qk_norm = true;
  full.qkv_bias = full.output_bias = config["attention_bias"].boolean(false);
  full.scale = 1 / std::sqrt(positive(config["query_pre_attn_scalar"], 256));
  AttentionStyle sliding = full;
  sliding.rotation = d.rotation(RopeSettings(config, true), full.head_size);
  sliding.window = config.size("sliding_window", 0);

  ValueId x = b.token_rows(d.tokens, std::sqrt(d.width));
  for (std::int64_t i = 0; i < d.layers; ++i) {
    const std::string layer = d.name_of(i);
    const bool slides = d.slides(i, (i + 1) % config.size("sliding_window_pattern", 6) != 0);
    Decoder::KeysAndValues kv;
    ValueId h = d.attention(d.norm(x, layer + "input_layernorm"), i, slides ? sliding : full, kv);
    x = d.sum(d.remaining_rows(x), d.norm(h, layer + "post_attention_layernorm"));

    h = d.mlp(d.norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp",
              config.size("intermediate_size"));
    x = d.sum(x, d.norm(h, layer + "post_feedforward_layernorm"));
  }
  finish_gemma(d, x);
}

void build_gemma4(ModelBuilder& b) {
  Config& config = b.config();
  set_gemma_defaults(config,
                     R"("vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512,
      "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
      "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}})");
  if (config["use_bidirectional_attention"].is_set())
    config["use_bidirectional_attention"].refuse_unless_one_of({"vision"});
  Decoder d(b, RopeSettings(config, false));
  d.activation_key = "hidden_activation";
  const std::int64_t first_sharer =
      d.layers - config["num_kv_shared_layers"].integer(0, d.layers, 0);
  const std::int64_t own_size = config.size_or_zero("hidden_size_per_layer_input");
  const bool bias = config["attention_bias"].boolean(false);
  // By whether a layer slides, and its head size. The last layers read the latest of their kind.
  std::map<std::pair<bool, std::int64_t>, std::pair<Rotation, Decoder::KeysAndValues>> kinds;

  ValueId x = b.token_rows(d.tokens, std::sqrt(d.width));
  const ValueId own_embeddings = own_size != 0 ? embed_for_each_layer(d, x, own_size) : ValueId{};
  for (std::int64_t i = 0; i < d.layers; ++i) {
    const std::string layer = d.name_of(i);
    const bool slides = d.slides(i, (i + 1) % 6 != 0) && i != d.layers - 1;
    const LayerSizes size(d, i, slides);
    auto& [rotation, kv] = kinds[{slides, size.head_size}];
    if (!rotation.table) rotation = d.rotation(RopeSettings(config, slides), size.head_size);
    if (i < first_sharer) kv = {};
    if (i >= first_sharer && !kv.k)
      config["num_kv_shared_layers"].reject("less than the layers of each type");
    const AttentionStyle style{
        .kv_heads = size.kv_heads,
        .head_size = size.head_size,
        .rotation = rotation,
        .window = slides ? config.size("sliding_window") : 0,
        .scale = 1,
        .qkv_bias = bias,
        .output_bias = bias,
        .qk_norm = true,
        .v_norm = true,
        .values_from_keys = !slides && config["attention_k_eq_v"].boolean(false)};
    ValueId h = d.attention(d.norm(x, layer + "input_layernorm"), i, style, kv);
    x = d.sum(d.remaining_rows(x), d.norm(h, layer + "post_attention_layernorm"));

    const bool wide = i >= first_sharer && config["use_double_wide_mlp"].boolean(false);
    h = d.mlp(d.norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp",
              (wide ? 2 : 1) * size.inner);
    if (config["enable_moe_block"].boolean(false)) {
      h = d.norm(h, layer + "post_feedforward_layernorm_1");
      h = d.sum(h, gemma4_experts(d, x, layer));
    }
    x = d.sum(x, d.norm(h, layer + "post_feedforward_layernorm"));

    if (own_embeddings) {
      const ValueId own = d.remaining_rows(
          b.add(ops::Slice{.first = i * own_size, .count = own_size}, {own_embeddings}));
      h = d.gated(b.linear(x, {layer + "per_layer_input_gate", own_size}), own);
      h = b.linear(h, {layer + "per_layer_projection", d.width});
      x = d.sum(x, d.norm(h, layer + "post_per_layer_input_norm"));
    }
    x = times_stored(d, x, layer + "layer_scalar");
  }
  finish_gemma(d, x);
}

}  // namespace anybit::llm
