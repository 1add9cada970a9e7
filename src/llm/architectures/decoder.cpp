#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

Embedding token_table(ModelBuilder& b) {
  const std::string name = b.prefix() + "embed_tokens";
  const char* key = "tie_word_embeddings";
  const bool tied = b.whole_config()[key].boolean(b.config()[key].boolean(false));
  return {name, {b.vocab_size(name), b.config().size("hidden_size")}, tied};
}

/// `rope` turns element i of a head with element i + head_size / 2. So for a rope that turns fewer,
/// the others are moved between its two halves, and get no angle. Queries and keys move alike.
Tensor columns_for_partial_rope(std::int64_t width, std::int64_t head_size, std::int64_t turned) {
  std::vector<std::int32_t> columns;
  for (std::int64_t column = 0; column < width; ++column) {
    const std::int64_t half = column % head_size / (head_size / 2);
    const std::int64_t pair = column % (head_size / 2);
    const std::int64_t within = pair < turned / 2
                                    ? half * turned / 2 + pair
                                    : turned + half * (head_size - turned) / 2 + pair - turned / 2;
    columns.push_back(static_cast<std::int32_t>(column - column % head_size + within));
  }
  return Tensor::from(columns);
}

}  // namespace

Decoder::Decoder(ModelBuilder& builder, RopeSettings rope_settings)
    : b(builder),
      config(b.config()),
      width(config.size("hidden_size")),
      layers(config.layer_count("num_hidden_layers")),
      heads(config.size("num_attention_heads")),
      eps(static_cast<float>(config["rms_norm_eps"].number(1e-6))),
      tokens(token_table(b)),
      rope_(std::move(rope_settings)) {
  b.info().layers = layers;
  // Saved without its head, or as a part of a multimodal model by transformers 5, or by 4 and MLX.
  for (const char* other : {"", "model.language_model.", "language_model.model."})
    b.weights().allow_other_prefix(b.prefix(), other, "embed_tokens");
  b.weights().allow_other_prefix(kHead, concat("language_model.", kHead), "");
  const std::int64_t trained = rope_.type == "longrope"
                                   ? rope_.trained_context.integer(1, INT32_MAX, rope_.context)
                                   : rope_.context;
  if (trained < rope_.context) b.info().long_context_length = rope_.context;
  rope_.long_context = trained < rope_.context && b.wants_long_context();
  b.set_context_length(rope_.long_context ? rope_.context : std::min(trained, rope_.context),
                       rope_.scaled_context());
}

std::string Decoder::name_of(std::int64_t layer) const {
  return concat(b.prefix(), "layers.", layer, ".");
}

bool Decoder::slides(std::int64_t layer, bool usually) const {
  const io::Json types = config["layer_types"];
  const bool has_window = config.size("sliding_window", 0) != 0;
  if (!types) return usually && has_window;
  const std::vector<io::Json> items = types.items();
  if (layer >= std::ssize(items)) types.reject("a list with an item for each layer");
  const io::Json& type = items[static_cast<std::size_t>(layer)];
  if (equal_ignoring_case(type.string(), "full_attention")) return false;
  if (equal_ignoring_case(type.string(), "sliding_attention") && has_window &&
      config["use_sliding_window"].boolean(true))
    return true;
  throw Unsupported(concat(type.describe(),
                           ", but only full_attention is supported, and sliding_attention "
                           "if the architecture and the config have a sliding window"));
}

std::int64_t Decoder::window_of(std::int64_t layer, bool usually) const {
  return slides(layer, usually) ? config.size("sliding_window") : 0;
}

Rotation Decoder::rotation(const RopeSettings& settings, std::int64_t head_size) {
  if (head_size == 0 || head_size % 2 != 0)
    config["num_attention_heads"].reject("such that the head size is even");
  auto [frequencies, gain] = read_rope(settings, head_size);
  std::vector<float> gains(frequencies.size(), gain);
  const std::int64_t turned = 2 * std::ssize(frequencies);
  frequencies.resize(static_cast<std::size_t>(head_size / 2), 0);
  gains.resize(frequencies.size(), 1);
  const ValueId table =
      b.add(ops::RopeTable{}, {b.input(Input::positions), b.constant(Tensor::from(frequencies))});
  if (gain == 1) return {table, turned};
  return {b.add(ops::ScaleColumns{}, {table, b.constant(Tensor::from(gains))}), turned};
}

AttentionStyle Decoder::usual_attention() {
  const std::int64_t head_size = config.size("head_dim", width / heads);
  return {config.size("num_key_value_heads", heads), head_size, rotation(rope_, head_size)};
}

ValueId Decoder::gated(ValueId gate, ValueId up) {
  return b.add(ops::Mul{}, {b.activation(gate, config[activation_key], "silu"), up});
}

ValueId Decoder::norm_in_pieces(ValueId x, std::int64_t size, const std::string& name) {
  const std::int64_t all = b.width_of(x);
  const ValueId y = norm(b.add(ops::Reshape{{all / size, size}}, {x}), name);
  return b.add(ops::Reshape{{all}}, {y});
}

ValueId Decoder::rotated(ValueId x, const AttentionStyle& style) {
  const auto [table, turned] = style.rotation;
  if (!table) return x;
  if (turned < style.head_size) {
    const Tensor columns = columns_for_partial_rope(b.width_of(x), style.head_size, turned);
    x = b.add(ops::GatherColumns{}, {x, b.constant(columns)});
  }
  return b.add(ops::Rope{}, {x, table});
}

ValueId Decoder::attention(ValueId h, std::int64_t layer, const AttentionStyle& style,
                           KeysAndValues& kv) {
  if (heads % style.kv_heads != 0)
    config["num_key_value_heads"].reject(concat("a divisor of the ", heads, " heads"));
  const std::string name = name_of(layer) + "self_attn.";
  const std::int64_t q_width = heads * style.head_size;
  const std::int64_t kv_width = style.kv_heads * style.head_size;
  const ValueId qkv =
      style.fused ? b.linear(h, {name + "qkv_proj", q_width + 2 * kv_width}) : ValueId{};
  const auto project = [&](const char* part, std::int64_t first, std::int64_t count) {
    if (style.fused) return b.add(ops::Slice{.first = first, .count = count}, {qkv});
    return b.linear(h, {concat(name, part, "_proj"), count, style.qkv_bias});
  };
  const auto placed = [&](ValueId x, const char* norm_name) {
    return rotated(style.qk_norm ? norm_in_pieces(x, style.head_size, name + norm_name) : x, style);
  };

  const ValueId queries = project("q", 0, (style.output_gate ? 2 : 1) * q_width);
  const auto of_each_head = [&](std::int64_t first) {
    const ValueId both = b.add(ops::Reshape{{heads, 2 * style.head_size}}, {queries});
    return b.add(ops::Reshape{{q_width}}, {b.add(ops::Slice{first, style.head_size}, {both})});
  };
  const ValueId q = placed(style.output_gate ? of_each_head(0) : queries, "q_norm");
  if (kv.k) {
    for (const char* unused : {"k_proj", "v_proj", "k_norm"}) b.weights().ignore(name + unused);
  } else {
    const ValueId k = project("k", q_width, kv_width);
    ValueId v = style.values_from_keys ? k : project("v", q_width + kv_width, kv_width);
    if (style.v_norm) v = norm_in_pieces(v, style.head_size, "");
    kv = b.cached(placed(k, "k_norm"), v, style.head_size, style.window);
  }
  const ValueId sinks = style.sinks ? b.weights().vector(name + "sinks", heads) : ValueId{};
  h = b.attention({style.scale, style.window}, q, kv, sinks);
  if (style.output_gate)
    h = b.add(ops::Mul{}, {h, b.add(ops::Sigmoid{}, {of_each_head(style.head_size)})});
  return b.linear(narrowed_if_last(h, layer), {name + "o_proj", width, style.output_bias});
}

ValueId Decoder::mlp(ValueId h, const std::string& name, std::int64_t inner, bool bias) {
  const ValueId gate = b.linear(h, {name + ".gate_proj", inner, bias});
  const ValueId up = b.linear(h, {name + ".up_proj", inner, bias});
  return b.linear(gated(gate, up), {name + ".down_proj", width, bias});
}

ValueId Decoder::experts(ValueId h, ValueId scores, const std::string& name,
                         const ExpertStyle& style) {
  if (style.choice.slots > style.count) {
    const io::Json usual = config["num_experts_per_tok"];
    (usual ? usual : config["top_k_experts"])
        .reject(concat("at most the ", style.count, " experts"));
  }
  const std::vector<ValueId> chosen = b.add_node(style.choice, {scores, style.factors});
  const auto project = [&](ValueId x, io::Projection projection, std::int64_t outputs) {
    return b.experts(
        x, chosen[0],
        {name, projection, style.count, {outputs, b.width_of(x)}, style.gpt_oss.has_value()});
  };
  const ValueId gate = project(h, io::Projection::gate, style.inner);
  const ValueId up = project(h, io::Projection::up, style.inner);
  h = style.gpt_oss ? b.add(*style.gpt_oss, {gate, up}) : gated(gate, up);
  return b.add(ops::MixExperts{}, {project(h, io::Projection::down, width), chosen[1]});
}

void Decoder::build_like_llama(const std::function<AttentionStyle(std::int64_t)>& style_of,
                               const std::function<ValueId(ValueId, std::int64_t)>& feed_forward) {
  ValueId x = b.token_rows(tokens);
  for (std::int64_t i = 0; i < layers; ++i) {
    const std::string layer = name_of(i);
    KeysAndValues kv;
    ValueId h = attention(norm(x, layer + "input_layernorm"), i, style_of(i), kv);
    x = sum(remaining_rows(x), h);

    h = norm(x, layer + "post_attention_layernorm");
    x = sum(x, feed_forward ? feed_forward(h, i)
                            : mlp(h, layer + "mlp", config.size("intermediate_size"),
                                  config["mlp_bias"].boolean(false)));
  }
  x = norm(x, b.prefix() + "norm");
  if (b.info().task == Task::classification)
    x = b.linear(x, {.name = "score", .outputs = config.label_count(), .stays_as_stored = true});
  b.head(x, tokens);
}

}  // namespace anybit::llm
