// Gemma normalizes each branch before and after it. Most layers see only a window, and those have
// a rope of their own.
#include <numbers>

#include "llm/architectures/architectures.hpp"
#include "llm/architectures/heads.hpp"

namespace anybit::llm {
namespace {

constexpr Names kGemmaNames{.after_mixer = "post_attention_layernorm",
                            .before_feed_forward = "pre_feedforward_layernorm",
                            .after_feed_forward = "post_feedforward_layernorm",
                            .activation_key = "hidden_activation"};

void set_gemma_defaults(Config& config, std::string_view own) {
  config.set_defaults(concat(R"({"hidden_size": 2304, "intermediate_size": 9216,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
      "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, )",
                             own, "}"));
}

float cap_in(const Config& config, const char* key) {
  return config[key] ? positive(config[key]) : 0;
}

/// Gemma 2 and 3. Every `period`-th layer sees all.
void build_older_gemma(Decoder& d, AttentionStyle full, Rotation for_windows, std::int64_t period) {
  const Config& config = d.config;
  d.norm_offset = config["norms_include_one"].boolean(false) ? 0 : 1;  // GGUF has added it.
  full.qkv_bias = full.output_bias = config["attention_bias"].boolean(false);
  full.scale = 1 / std::sqrt(positive(config["query_pre_attn_scalar"], 256));
  AttentionStyle sliding = full;
  sliding.rotation = for_windows;
  sliding.window = config.size("sliding_window", 0);
  if (d.b.info().is_encoder) sliding.window = sliding.window / 2 + 1;  // Half on either side.
  const auto mixer = [&](ValueId h, std::int64_t i) {
    return d.attention(h, i, d.slides(i, (i + 1) % period != 0) ? sliding : full);
  };
  d.finish(d.stack(d.b.token_rows(d.tokens, std::sqrt(d.width)), mixer), 1,
           cap_in(config, "final_logit_softcapping"));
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
  // llama.cpp would load an adapter for it, and then pass that over.
  ValueId h = b.linear(
      x, {.name = b.prefix() + "per_layer_model_projection", .outputs = all, .is_frozen = true});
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
      d.router(b.add(ops::RmsNorm{d.eps}, {x, scale}), layer + "router.proj", count);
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
      d.b.gathered(d.b.weights().vector(name, 1), d.width, [](std::int64_t) { return 0; });
  return d.b.add(ops::ScaleColumns{}, {x, repeated});
}

/// Gemma 4's drafting head has no keys and values, but reads the last ones of its model. Attention
/// writes a row's own, so the features bring those of the model's last token, to be written again:
///
///   [ hidden state | keys, values of the layers that see all | keys, values of those that slide ]
class Assistant {
 public:
  explicit Assistant(Decoder& d)
      : d_(d), model_(*d.b.target), width_(model_.width_of(model_.exposed.last)) {
    ModelBuilder& b = d.b;
    if (model_.exposed.shared.empty()) refuse_model(b, "it is for a Gemma 4");
    expect_alike(b, "hidden size", Config(b.whole_config()).size("backbone_hidden_size", 1536),
                 width_);
    expect_alike(b, "vocabulary", d.tokens.shape[0], model_.info().vocab_size);
    b.set_context_length(model_.info().context_length, model_.info().planned_positions);
    b.weights().ignore("masked_embedding");  // A shortcut to the likeliest of its logits.
    std::vector<ValueId> read{model_.exposed.last};
    for (const auto& [kind, kv] : model_.exposed.shared) read.insert(read.end(), {kv.k, kv.v});
    features_ = b.input(Input::features, read_from_target(b, read));
  }

  ValueId first_input() const {
    const ValueId token = d_.b.token_rows(model_.exposed.table, std::sqrt(width_));
    return d_.b.linear(d_.b.joined(token, d_.slice(features_, 0, width_)),
                       {"pre_projection", d_.width});
  }

  Decoder::KeysAndValues keys_and_values(std::pair<bool, std::int64_t> wanted) const {
    for (std::int64_t first = width_; const auto& [kind, theirs] : model_.exposed.shared) {
      const std::int64_t size = model_.width_of(theirs.k);
      if (first += 2 * size; kind != wanted) continue;
      Decoder::KeysAndValues own = d_.b.borrowed(theirs);
      own.k = d_.slice(features_, first - 2 * size, size);
      own.v = d_.slice(features_, first - size, size);
      return own;
    }
    refuse_model(d_.b, concat("it reads the keys of heads of ", wanted.second));
  }

  /// Its query stands one place after the last key.
  std::int64_t window() const {
    return std::max<std::int64_t>(model_.config().size("sliding_window") - 1, 1);
  }

  void finish(ValueId x) const {
    ModelBuilder& b = d_.b;
    x = d_.norm(x, "model.norm");
    const ValueId own = b.linear(x, {"post_projection", width_});
    const ValueId kept = d_.slice(b.wanted_rows(features_), width_, b.width_of(features_) - width_);
    finish_head(b, x, b.joined(own, kept), &d_.tokens);
  }

 private:
  Decoder& d_;
  ModelBuilder& model_;
  std::int64_t width_;
  ValueId features_;
};

void build_any_gemma4(ModelBuilder& b, std::string_view defaults) {
  Config& config = b.config();
  set_gemma_defaults(
      config,
      concat(defaults, R"(, "vocab_size": 262144, "num_hidden_layers": 30, "rope_theta": 1e6,
      "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}})"));
  if (config["use_bidirectional_attention"].is_set())
    config["use_bidirectional_attention"].refuse_unless_one_of({"vision"});
  Decoder d(b, RopeSettings(config, false), kGemmaNames);
  const auto assistant = b.target != nullptr ? std::make_unique<Assistant>(d) : nullptr;
  const std::int64_t first_sharer =
      assistant ? 0 : d.layers - config["num_kv_shared_layers"].integer(0, d.layers, 0);
  const std::int64_t own_size = config.size_or_zero("hidden_size_per_layer_input");
  const bool bias = config["attention_bias"].boolean(false);
  // By whether a layer slides, and its head size. The last layers read the latest of their kind.
  std::map<std::pair<bool, std::int64_t>, Rotation> rotations;
  const std::int64_t window = assistant ? assistant->window() : config.size("sliding_window", 0);

  ValueId x = assistant ? assistant->first_input() : b.token_rows(d.tokens, std::sqrt(d.width));
  const ValueId own_embeddings = own_size != 0 ? embed_for_each_layer(d, x, own_size) : ValueId{};
  for (std::int64_t i = 0; i < d.layers; ++i) {
    const std::string layer = d.name_of(i);
    const bool slides = d.slides(i, (i + 1) % 6 != 0) && i != d.layers - 1;
    const LayerSizes size(d, i, slides);
    const std::pair kind(slides, size.head_size);
    Rotation& rotation = rotations[kind];
    Decoder::KeysAndValues& kv = b.exposed.shared[kind];
    b.exposed.layer_inputs.push_back(x);
    if (!rotation.table) rotation = d.rotation(RopeSettings(config, slides), size.head_size);
    if (i < first_sharer) kv = {};
    if (assistant && !kv.k) kv = assistant->keys_and_values(kind);
    if (i >= first_sharer && !kv.k)
      config["num_kv_shared_layers"].reject("less than the layers of each type");
    const AttentionStyle style{
        .kv_heads = size.kv_heads,
        .head_size = size.head_size,
        .rotation = rotation,
        .window = slides ? window : 0,
        .scale = 1,
        .qkv_bias = bias,
        .output_bias = bias,
        .qk_norm = true,
        .v_norm = true,
        .values_from_keys = !slides && config["attention_k_eq_v"].boolean(false)};
    ValueId h = d.attention(d.norm(x, layer + "input_layernorm"), i, style, kv);
    x = d.sum(d.narrowed_if_last(x, i), d.norm(h, layer + "post_attention_layernorm"));

    const bool wide = i >= first_sharer && config["use_double_wide_mlp"].boolean(false);
    h = d.mlp(d.norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp",
              (wide ? 2 : 1) * size.inner);
    if (config["enable_moe_block"].boolean(false)) {
      h = d.norm(h, layer + "post_feedforward_layernorm_1");
      h = d.sum(h, gemma4_experts(d, x, layer));
    }
    x = d.sum(x, d.norm(h, layer + "post_feedforward_layernorm"));

    if (own_embeddings) {
      const ValueId own = d.narrowed_if_last(d.slice(own_embeddings, i * own_size, own_size), i);
      h = d.gated(b.linear(x, {layer + "per_layer_input_gate", own_size}), own);
      h = b.linear(h, {layer + "per_layer_projection", d.width});
      x = d.sum(x, d.norm(h, layer + "post_per_layer_input_norm"));
    }
    x = times_stored(d, x, layer + "layer_scalar");
  }
  if (assistant) return assistant->finish(x);
  d.finish(x, 1, cap_in(config, "final_logit_softcapping"));
}

}  // namespace

void build_gemma2(ModelBuilder& b) {
  Config& config = b.config();
  set_gemma_defaults(config,
                     R"("vocab_size": 256000, "num_hidden_layers": 26, "sliding_window": 4096,
      "max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30)");
  config.refuse_if_set("use_bidirectional_attention");
  Decoder d(b, kGemmaNames);
  AttentionStyle full = d.usual_attention();
  full.cap = cap_in(config, "attn_logit_softcapping");
  build_older_gemma(d, full, full.rotation, 2);
}

/// And EmbeddingGemma, which is an encoder.
void build_gemma3(ModelBuilder& b) {
  Config& config = b.config();
  set_gemma_defaults(config,
                     R"("vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096,
      "max_position_embeddings": 131072, "rope_theta": 1e6)");
  if (b.info().task == Task::generation) config.refuse_if_set("use_bidirectional_attention");
  b.info().is_encoder = config["use_bidirectional_attention"].boolean(false);
  Decoder d(b, RopeSettings(config, false), kGemmaNames);
  AttentionStyle full = d.usual_attention();
  full.qk_norm = true;
  build_older_gemma(d, full, d.rotation(RopeSettings(config, true), full.head_size),
                    config.size("sliding_window_pattern", 6));
}

void build_gemma4(ModelBuilder& b) {
  build_any_gemma4(b, R"("max_position_embeddings": 131072, "sliding_window": 512,
      "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144)");
}

void build_gemma4_unified(ModelBuilder& b) {
  build_any_gemma4(b, R"("max_position_embeddings": 262144, "sliding_window": 1024)");
}

/// Its layers are Gemma 2's. Those that see all have no rope, and attention has gates.
void build_muse_glimmer(ModelBuilder& b) {
  Config& config = b.config();
  config.set_defaults(
      R"({"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128,
      "rms_norm_eps": 1e-5, "sliding_window": 2048, "final_logit_softcapping": 20})");
  Decoder d(b, kGemmaNames);
  // GGUF has added 1 to the norms, and has put the queries' factor into weights for theirs.
  const bool is_from_gguf = config["norms_include_one"].boolean(false);
  d.norm_offset = is_from_gguf ? 0 : 1;
  if (!is_from_gguf) d.names.q_norm = d.names.k_norm = "";
  d.eps_after = positive(config["post_norm_eps"], 1e-8);
  AttentionStyle usual = d.usual_attention();
  usual.scale =
      (is_from_gguf ? 1 : positive(config["qk_scale_factor"], 3.87)) / std::sqrt(usual.head_size);
  usual.qkv_bias = usual.output_bias = config["attention_bias"].boolean(false);
  usual.qk_norm = true;
  usual.gate = "gate_proj";
  const auto mixer = [&](ValueId h, std::int64_t layer) {
    const bool is_local = (d.layers - 1 - layer) % 4 != 0;
    AttentionStyle style = usual;
    style.window = d.window_of(layer, is_local);
    if (d.item_of("layer_rope_theta", layer).number(is_local ? 1 : 0) == 0) style.rotation = {};
    return d.attention(h, layer, style);
  };
  const ValueId x = d.stack(d.norm(b.token_rows(d.tokens), ""), mixer);
  d.norm_offset = 0;
  d.finish(x, positive(config["output_multiplier"], 0.19611613513818404),
           cap_in(config, "final_logit_softcapping"));
}

}  // namespace anybit::llm
