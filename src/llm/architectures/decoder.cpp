#include "llm/architectures/decoder.hpp"

#include "llm/architectures/heads.hpp"

namespace anybit::llm {
namespace {

Embedding token_table(ModelBuilder& b, const char* module) {
  if (module == nullptr) return {};
  const std::string name = b.prefix() + module;
  const char* key = "tie_word_embeddings";
  const bool tied = b.whole_config()[key].boolean(b.config()[key].boolean(false));
  return {name, {b.vocab_size(name), b.config().size("hidden_size")}, tied};
}

}  // namespace

Decoder::Decoder(ModelBuilder& builder, RopeSettings rope_settings, const Names& own_names)
    : b(builder),
      config(b.config()),
      names(own_names),
      width(config.size("hidden_size")),
      layers(config.layer_count("num_hidden_layers")),
      heads(config.size("num_attention_heads")),
      eps(static_cast<float>(config[names.eps_key].number(1e-6))),
      tokens(token_table(b, names.embedding)),
      rope_(std::move(rope_settings)) {
  b.info().layers = layers;
  if (names.embedding == nullptr) return;
  // Saved without its head, or as a part of a multimodal model by transformers 5, or by 4 and MLX.
  for (const char* other : {"", "model.language_model.", "language_model.model."})
    b.weights().allow_other_prefix(b.prefix(), other, names.embedding);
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
  return concat(b.prefix(), names.layers, ".", layer, ".");
}

io::Json Decoder::item_of(const char* list, std::int64_t layer) const {
  if (!config[list] || is_mtp) return {};
  const std::vector<io::Json> items = config[list].items();
  if (layer >= std::ssize(items)) config[list].reject("a list with an item for each layer");
  return items[static_cast<std::size_t>(layer)];
}

bool Decoder::slides(std::int64_t layer, bool usually) const {
  const io::Json type = item_of("layer_types", layer);
  const bool has_window = config.size("sliding_window", 0) != 0;
  if (!type) return usually && has_window;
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

ValueId Decoder::norm_in_pieces(ValueId x, std::int64_t size, const std::string& name) {
  const std::int64_t all = b.width_of(x);
  const ValueId y = norm(b.add(ops::Reshape{{all / size, size}}, {x}), name);
  return b.add(ops::Reshape{{all}}, {y});
}

ValueId Decoder::scaled_rows(ValueId x, ValueId factors) {
  return b.add(ops::MixExperts{}, {b.add(ops::Reshape{{1, b.width_of(x)}}, {x}), factors});
}

ValueId Decoder::mlp(ValueId h, const std::string& name, std::int64_t inner, bool bias) {
  const auto project = [&](ValueId x, const char* module, std::int64_t outputs) {
    return linear(x, {concat(name, name.ends_with('.') ? "" : ".", module), outputs, bias});
  };
  const ValueId gate = names.gate != nullptr ? project(h, names.gate, inner) : ValueId{};
  const ValueId up = project(h, names.up, inner);
  return project(gate ? gated(gate, up) : activated(up), names.down, width);
}

ValueId Decoder::fused_mlp(ValueId h, const std::string& both, const std::string& down,
                           std::int64_t inner, bool bias) {
  h = b.linear(h, {both, 2 * inner, bias});
  const ValueId gate = slice(h, 0, inner);
  return b.linear(gated(gate, slice(h, inner, inner)), {down, width, bias});
}

ValueId Decoder::experts(ValueId h, ValueId scores, const std::string& name,
                         const ExpertStyle& style) {
  if (style.choice.slots > style.count) {
    const io::Json usual = config["num_experts_per_tok"];
    (usual ? usual : config["top_k_experts"])
        .reject(concat("at most the ", style.count, " experts"));
  }
  const std::vector<ValueId> chosen =
      b.add_node(style.choice, {scores, style.factors, style.shares});
  const auto project = [&](ValueId x, io::Projection projection, std::int64_t outputs) {
    return b.experts(
        x, chosen[0],
        {name, projection, style.count, {outputs, b.width_of(x)}, style.gpt_oss.has_value()});
  };
  const ValueId gate =
      names.gate != nullptr ? project(h, io::Projection::gate, style.inner) : ValueId{};
  const ValueId up = project(h, io::Projection::up, style.inner);
  const ValueId inner = !gate           ? activated(up)
                        : style.gpt_oss ? b.add(*style.gpt_oss, {gate, up})
                                        : gated(gate, up);
  return b.add(ops::MixExperts{}, {project(inner, io::Projection::down, b.width_of(h)), chosen[1]});
}

ValueId Decoder::experts_by_sigmoid(ValueId h, ValueId scores, ValueId bias,
                                    const std::string& name, ExpertStyle style) {
  if (config["scoring_func"]) config["scoring_func"].refuse_unless_one_of({"sigmoid"});
  const std::int64_t groups = config.size("n_group", 1);
  if (const std::int64_t best = config["topk_group"].integer(1, groups, groups); best < groups) {
    if (groups > ops::ChooseExperts::kMostGroups || style.count % groups != 0 ||
        style.count < 2 * groups)
      config["n_group"].reject(concat("at most 64, and cut the ", style.count,
                                      " experts into equal groups of 2 or more"));
    style.choice.groups = groups;
    style.choice.best_groups = best;
  }
  style.choice.renormalize = config["norm_topk_prob"].boolean(false);
  style.factors = b.filled(style.count, positive(config["routed_scaling_factor"], 1));
  style.shares = b.add(ops::Sigmoid{}, {scores});
  return experts(h, bias ? b.shifted(style.shares, bias) : style.shares, name, style);
}

ValueId Decoder::layer(ValueId x, std::int64_t number, const Block& mixer,
                       const Block& feed_forward) {
  const std::string name = name_of(number);
  b.exposed.layer_inputs.push_back(x);
  const auto run = [&](const Block& block, const char* before, const char* after) {
    ValueId h = block(norm(x, name + before), number);
    if (after != nullptr) h = b.rms_norm(h, name + after, eps_after, norm_offset);
    return residual_factor == 1 ? h : b.scaled(h, residual_factor);
  };
  const Block usual = [&](ValueId h, std::int64_t /*number*/) {
    return mlp(h, name + "mlp", config.size("intermediate_size"),
               config["mlp_bias"].boolean(false));
  };
  const ValueId mixed = run(mixer, names.before_mixer, names.after_mixer);
  x = sum(narrowed_if_last(x, number), mixed);
  return sum(x, run(feed_forward ? feed_forward : usual, names.before_feed_forward,
                    names.after_feed_forward));
}

ValueId Decoder::stack(ValueId x, const Block& mixer, const Block& feed_forward) {
  if (is_mtp) {
    const std::string name = name_of(layers);
    const ValueId features = mtp_features(*this, width);
    const ValueId token = norm(x, name + "enorm");
    x = b.linear(b.joined(token, norm(features, name + "hnorm")), {name + "eh_proj", width});
    return layer(x, layers, mixer, feed_forward);
  }
  for (std::int64_t i = 0; i < layers; ++i) {
    x = layer(x, i, mixer, feed_forward);
    if (b.picture_rows() && (i + 2) * width <= b.width_of(b.picture_rows()))
      x = sum(x, narrowed_if_last(slice(b.picture_rows(), (i + 1) * width, width), i));
  }
  return x;
}

void Decoder::finish(ValueId x, double factor, float cap) {
  if (is_mtp) {
    x = norm(x, name_of(layers) + "shared_head.norm");
    return finish_head(b, x, x);
  }
  if (!b.info().is_encoder &&
      b.info().slot_bytes(StateKind::pages) + b.info().slot_bytes(StateKind::window) == 0)
    throw Unsupported(
        concat(config["layer_types"].describe(), ", but one layer must have attention"));
  b.exposed.layer_inputs.push_back(x);
  x = norm(x, b.prefix() + names.last_norm);
  if (b.info().task == Task::classification) x = router(x, "score", config.label_count());
  b.head(factor == 1 || b.info().task != Task::generation ? x : b.scaled(x, factor), tokens, cap);
}

void Decoder::build_like_llama(const std::function<AttentionStyle(std::int64_t)>& style_of,
                               const Block& feed_forward) {
  const auto mixer = [&](ValueId h, std::int64_t i) { return attention(h, i, style_of(i)); };
  finish(stack(b.token_rows(tokens), mixer, feed_forward));
}

}  // namespace anybit::llm
