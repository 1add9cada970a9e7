#include "llm/architectures/decoder.hpp"

#include "core/text.hpp"
#include "llm/rope_frequencies.hpp"

namespace anybit::llm {
namespace {

std::int64_t window_of(const io::Json& config, const DecoderStyle& style, std::int64_t layer) {
  const io::Json types = config["layer_types"];
  if (!types) return layer >= style.first_sliding_layer ? style.window : 0;
  const std::vector<io::Json> items = types.items();
  if (layer >= std::ssize(items)) types.reject("a list with an item for each layer");
  const io::Json& type = items[static_cast<std::size_t>(layer)];
  if (equal_ignoring_case(type.string(), "full_attention")) return 0;
  if (equal_ignoring_case(type.string(), "sliding_attention") && style.window > 0)
    return style.window;
  throw Unsupported(concat(type.describe(),
                           ", but only full_attention is supported, and sliding_attention "
                           "if the architecture and the config have a sliding window"));
}

}  // namespace

std::int64_t sliding_window(const Config& config) {
  return config.size("sliding_window", config.has("sliding_window") ? 0 : 4096);
}

void build_decoder(ModelBuilder& b, const DecoderStyle& style) {
  const Config& config = b.config();
  const auto size_or = [&](const char* key, std::int64_t stated_default, std::int64_t implied) {
    return config.size(key, config.has(key) || stated_default == 0 ? implied : stated_default);
  };
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t layers = config.layer_count("num_hidden_layers");
  const std::int64_t heads = config.size("num_attention_heads");
  const std::int64_t kv_heads = size_or("num_key_value_heads", style.default_kv_heads, heads);
  const std::int64_t head_size = size_or("head_dim", style.default_head_size, width / heads);
  const std::int64_t inner = config.size("intermediate_size");
  const auto eps = static_cast<float>(config["rms_norm_eps"].number(1e-6));
  if (heads % kv_heads != 0)
    config["num_key_value_heads"].reject(concat("a divisor of the ", heads, " heads"));
  if (head_size == 0 || head_size % 2 != 0)
    config["num_attention_heads"].reject("such that the head size is even");
  const std::int64_t context = config.size("max_position_embeddings", style.default_context);
  b.set_context_length(context, scaled_context(config, context));
  b.weights().allow_missing_prefix("model.", "embed_tokens");

  const Embedding tokens{"model.embed_tokens",
                         {b.vocab_size("model.embed_tokens"), width},
                         config["tie_word_embeddings"].boolean(false)};
  ValueId x = b.embedding(tokens, b.tokens());
  const ValueId angles = b.add(
      ops::RopeTable{}, {b.positions(), b.constant(rope_frequencies(config, head_size, context))});

  for (std::int64_t i = 0; i < layers; ++i) {
    const std::string layer = concat("model.layers.", i, ".");
    const std::string attention = layer + "self_attn.";
    ValueId h = b.rms_norm(x, layer + "input_layernorm", eps);
    const auto project = [&](const char* name, std::int64_t count) {
      return b.linear(h, {concat(attention, name, "_proj"), count * head_size, style.qkv_bias});
    };
    const auto rotated = [&](const char* name, std::int64_t count) {
      ValueId y = project(name, count);
      if (style.qk_norm) {
        y = b.rms_norm(b.add(ops::Reshape{{count, head_size}}, {y}),
                       concat(attention, name, "_norm"), eps);
        y = b.add(ops::Reshape{{count * head_size}}, {y});
      }
      return b.add(ops::Rope{}, {y, angles});
    };
    h = b.attention({.window = window_of(config, style, i)},
                    {rotated("q", heads), rotated("k", kv_heads), project("v", kv_heads)},
                    head_size);
    if (i == layers - 1) {
      x = b.wanted_rows(x);
      h = b.wanted_rows(h);
    }
    x = b.add(ops::Add{}, {x, b.linear(h, {attention + "o_proj", width, style.output_bias})});

    h = b.rms_norm(x, layer + "post_attention_layernorm", eps);
    const ValueId gate = b.activation(b.linear(h, {layer + "mlp.gate_proj", inner, style.mlp_bias}),
                                      config["hidden_act"], "silu");
    h = b.add(ops::Mul{}, {gate, b.linear(h, {layer + "mlp.up_proj", inner, style.mlp_bias})});
    x = b.add(ops::Add{}, {x, b.linear(h, {layer + "mlp.down_proj", width, style.mlp_bias})});
  }
  b.head(b.rms_norm(x, "model.norm", eps), tokens);
}

}  // namespace anybit::llm
