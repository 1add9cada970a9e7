#include "llm/architectures/heads.hpp"

#include "llm/architectures/architectures.hpp"

namespace anybit::llm {
namespace {

/// The *likely* tokens are the first of the vocabulary, whose merges were the commonest.
constexpr std::int64_t kLikelyShare = 4;

bool is_eagle3(const io::Json& config) {
  return config["draft_vocab_size"] &&
         (config["num_hidden_layers"].text() == "1" || config["transformer_layer_config"]);
}
bool is_assistant(const io::Json& config) {
  const std::string type = config["model_type"].string("");
  return type == "gemma4_assistant" || type == "gemma4_unified_assistant";
}

/// A plan from rows of this type to what `make` gives for them.
ModelBuilder& add_part(ModelBuilder& owner, const char* name, const TensorType& rows,
                       FunctionRef<ValueId(ModelBuilder&, ValueId)> make) {
  ModelBuilder& part = owner.add_plan(name);
  part.output("rows", make(part, part.input("rows", rows)));
  return part;
}

/// The tensor `d2t` has, for each token of the head, how much later it is in the model's
/// vocabulary; in GGUF, where it is there.
Tokens read_draft_tokens(ModelBuilder& b, std::int64_t count) {
  const io::Checkpoint& checkpoint = b.weights().checkpoint();
  const std::int64_t vocabulary = b.target->info().vocab_size;
  b.weights().ignore("d2t");
  b.weights().ignore("t2d");
  if (!checkpoint.has("d2t")) {
    expect_alike(b, "vocabulary", count, vocabulary);
    return {};
  }
  checkpoint.expect_shape("d2t", {count});
  const Tensor stored = checkpoint.tensor("d2t");
  if (stored.dtype() != DType::i64)
    throw FormatError(concat(checkpoint.path().string(), ": tensor d2t is ", stored.dtype(),
                             ", but must be i64"));
  Tokens tokens;
  for (std::int64_t i = 0; const std::int64_t value : stored.span<std::int64_t>()) {
    const std::int64_t base = checkpoint.gguf() != nullptr ? 0 : i++;
    if (value < -base || value >= vocabulary - base)
      refuse_model(b, concat("d2t names a token beyond the model's ", vocabulary));
    tokens.push_back(static_cast<std::int32_t>(base + value));
  }
  return tokens;
}

/// The residual streams of the model that an EAGLE-3 head reads.
std::vector<ValueId> choose_layers(const ModelBuilder& b) {
  const std::vector<ValueId>& before = b.target->exposed.layer_inputs;
  const std::int64_t depth = b.target->info().layers;
  if (depth < 4 || std::ssize(before) != depth + 1)
    throw Unsupported(concat("an EAGLE-3 head cannot read this model of ", depth, " layers of ",
                             b.target->info().architecture));
  const io::Json& config = b.whole_config();
  if (const io::Json uses = config["eagle_config"]["use_aux_hidden_state"]; !uses.boolean(true))
    throw Unsupported(concat(uses.describe(), ", so this is a head of an earlier EAGLE"));
  constexpr const char* kKey = "eagle_aux_hidden_state_layer_ids";
  const std::vector<io::Json> listed =
      (config[kKey] ? config : config["eagle_config"])[kKey].items();
  if (listed.empty())
    return {before[2], before[(before.size() - 1) / 2], before[before.size() - 4]};
  // Some trainers name the layers whose outputs they read. As in SGLang, a first of 1 shows that.
  const std::int64_t later = !config[kKey] && listed[0].integer(0, depth) == 1 ? 1 : 0;
  std::vector<ValueId> chosen;
  chosen.reserve(listed.size());
  for (const io::Json& layer : listed)
    chosen.push_back(before[static_cast<std::size_t>(layer.integer(0, depth - later) + later)]);
  return chosen;
}

/// One layer of Llama's, whose attention reads the embedding and the features side by side. Those
/// are fused from a few of the model's layers.
void build_eagle3(ModelBuilder& b) {
  const io::Json& whole = b.whole_config();
  if (whole.has("transformer_layer_config")) b.take_config("transformer_layer_config");
  b.config().set_defaults(R"({"max_position_embeddings": 2048})");
  Decoder d(b);
  if (d.layers != 1) d.config["num_hidden_layers"].reject("1");
  Weights& weights = b.weights();
  weights.allow_other_prefix("model.", "", "norm");
  weights.allow_other_prefix(d.name_of(0), "midlayer.", "hidden_norm");

  const std::vector<ValueId> read = choose_layers(b);
  const std::int64_t width = whole["target_hidden_size"].integer(1, INT32_MAX, d.width);
  expect_alike(b, "hidden size", width, b.target->width_of(read[0]));
  const TensorType features{DType::f32, {b.info().batch_tokens, read_from_target(b, read)}};
  add_part(b, kFusionPlan, features, [&](ModelBuilder& part, ValueId x) {
    if (whole["norm_before_fc"].boolean(false)) x = part.rms_norm(x, "input_norm", d.eps);
    ValueId all;
    for (std::int64_t i = 0; whole["fc_norm"].boolean(false) && i < std::ssize(read); ++i) {
      const ValueId one =
          part.rms_norm(part.add(ops::Slice{i * width, width}, {x}), concat("fc_norm.", i), d.eps);
      all = all ? part.joined(all, one) : one;
    }
    return part.linear(all ? all : x, {"fc", d.width});
  });

  const std::string layer = d.name_of(0);
  AttentionStyle style = d.usual_attention();
  style.qkv_bias = style.output_bias = d.config["attention_bias"].boolean(false);
  style.window = d.window_of(0, d.config["use_sliding_window"].boolean(false));
  const ValueId token = d.norm(b.token_rows(d.tokens), layer + "input_layernorm");
  ValueId x = b.input(Input::features, d.width);
  const ValueId normalized = d.norm(x, layer + "hidden_norm");
  if (whole["norm_before_residual"].boolean(false)) x = normalized;
  const ValueId seen = d.attention(b.joined(token, normalized), 0, style);
  x = d.sum(b.wanted_rows(x), seen);
  x = d.sum(x, d.mlp(d.norm(x, layer + "post_attention_layernorm"), layer + "mlp",
                     d.config.size("intermediate_size")));

  const Embedding output{
      kHead, {whole["draft_vocab_size"].integer(1, 1 << 24, d.tokens.shape[0]), d.width}};
  b.info().draft_tokens = read_draft_tokens(b, output.shape[0]);
  const auto is_stored = [&](const std::string& module) {
    return io::has_layer(weights.checkpoint(), weights.stored_name(module));
  };
  if (!is_stored(kHead) && !b.info().draft_tokens.empty())
    throw FormatError(
        concat(b.checkpoint().path().string(), ": tensor d2t is there, but lm_head is missing"));
  const Embedding own{d.tokens.name, {b.target->info().vocab_size, d.width}};
  const ValueId states = d.norm(x, "model.norm");
  finish_head(b, states, whole["norm_output"].boolean(false) ? states : x,
              is_stored(kHead) ? &output : nullptr, is_stored(own.name) ? &own : nullptr);
}

}  // namespace

bool is_whole_head(const io::Json& config) { return is_eagle3(config) || is_assistant(config); }

bool is_only_head(const io::Checkpoint& checkpoint) {
  const io::GgufModel* gguf = checkpoint.gguf();
  // The file of an MTP layer has the model's two ends too, and none of its layers.
  const auto is_of_layer = [](const auto& named) { return named.second.name.starts_with("blk."); };
  return is_whole_head(checkpoint.config()) ||
         (gguf != nullptr && std::ranges::none_of(gguf->tensors(), is_of_layer) &&
          !gguf->mtp_layers().tensors().empty());
}

void refuse_if_head(const io::Checkpoint& checkpoint) {
  if (!is_only_head(checkpoint)) return;
  throw InvalidArgument(concat(checkpoint.path().string(),
                               " is a drafting head; name the model that it is for, and give this "
                               "as --draft, or to `load` as draft_head"));
}

bool has_mtp_layer(const io::Checkpoint& checkpoint) {
  const auto is_of_it = [](const std::string& name) {
    return name.starts_with("mtp.") || name.starts_with("model.mtp.") ||
           name.ends_with(".enorm.weight");
  };
  return std::ranges::any_of(checkpoint.names(), is_of_it) && builds_mtp_layer(checkpoint.config());
}

void build_head(ModelBuilder& b) {
  const io::Checkpoint& checkpoint = b.weights().checkpoint();
  if (b.target->info().task != Task::generation)
    throw InvalidArgument("a model that generates no text takes no drafting head");
  if (is_eagle3(checkpoint.config())) {
    b.info().draft_head = "eagle3";
    build_eagle3(b);
  } else if (is_assistant(checkpoint.config())) {
    b.info().draft_head = "assistant";
    if (checkpoint.gguf() == nullptr) b.take_config("text_config");
    build_gemma4_unified(b);
  } else if (has_mtp_layer(checkpoint)) {
    b.info().draft_head = "mtp";
    build_architecture(b);
  } else {
    throw InvalidArgument(concat(checkpoint.path().string(),
                                 " is no drafting head: no EAGLE-3 head, no Gemma 4 assistant, and "
                                 "no MTP layer of Qwen, GLM or DeepSeek"));
  }
}

std::int64_t read_from_target(ModelBuilder& b, std::vector<ValueId> values) {
  std::int64_t width = 0;
  for (const ValueId value : values) width += b.target->width_of(value);
  b.features_in_target = std::move(values);
  return width;
}

void refuse_model(const ModelBuilder& b, const std::string& why) {
  throw InvalidArgument(
      concat(b.checkpoint().path().string(), " is a drafting head for another model: ", why));
}

void expect_alike(const ModelBuilder& b, std::string_view what, std::int64_t own,
                  std::int64_t theirs) {
  if (own != theirs)
    refuse_model(b, concat("it is for a ", what, " of ", own, ", and the model's is ", theirs));
}

ValueId mtp_features(Decoder& d, std::int64_t width) {
  ModelBuilder& b = d.b;
  // The names are DeepSeek's. Qwen has a module of its own for the layer.
  const std::string layer = d.name_of(d.layers);
  for (const std::string module : {"mtp.", "model.mtp."}) {
    if (!io::has_layer(b.checkpoint(), module + "pre_fc_norm_hidden")) continue;
    b.weights().use_other_prefix(layer, module + "layers.0.");
    for (const auto& [ours, theirs] : {std::pair{"enorm", "pre_fc_norm_embedding"},
                                       {"hnorm", "pre_fc_norm_hidden"},
                                       {"eh_proj", "fc"},
                                       {"shared_head.norm", "norm"},
                                       {"fc_", "fc_"},
                                       {"hyper_connection_mixer", "hyper_connection_mixer"}})
      b.weights().use_other_prefix(layer + ours, module + theirs);
  }
  expect_alike(b, "vocabulary", d.tokens.shape[0], b.target->config().size("vocab_size"));
  expect_alike(b, "hidden size", width, read_from_target(b, {b.target->exposed.last}));
  return b.input(Input::features, width);
}

void finish_head(ModelBuilder& b, ValueId states, ValueId features, const Embedding* output_head,
                 const Embedding* embedding) {
  ModelBuilder& model = *b.target;
  const Embedding& theirs = model.exposed.table;
  if (output_head == nullptr) expect_alike(b, "hidden size", b.width_of(states), theirs.shape[1]);
  if (embedding == nullptr)
    expect_alike(b, "hidden size", b.width_of(b.input(Input::embeddings)), theirs.shape[1]);
  b.output("states", states);
  b.output("own features", features);

  // The model's weights are in memory once, for all its plans.
  const auto count_once = [&](const Embedding* own, ModelBuilder& part) {
    if (own == nullptr) part.info().weight_bytes = 0;
  };
  const auto logits = [&](ModelBuilder& owner, const char* name, const Embedding& table,
                          std::int64_t tokens) -> ModelBuilder& {
    return add_part(
        owner, name, {DType::f32, {Model::kBatchSequences, b.width_of(states)}},
        [&](ModelBuilder& part, ValueId x) { return part.draft_logits(x, table, tokens); });
  };
  if (output_head != nullptr) logits(b, kLogitsPlan, *output_head, output_head->shape[0]);
  count_once(embedding,
             add_part(embedding != nullptr ? b : model, kEmbeddingPlan,
                      {DType::i32, {b.info().batch_tokens}}, [&](ModelBuilder& part, ValueId ids) {
                        return part.embedding(embedding != nullptr ? *embedding : theirs, ids);
                      }));
  if (output_head == nullptr) {
    count_once(output_head, logits(model, kLogitsPlan, theirs, theirs.shape[0]));
    logits(model, kLikelyPlan, theirs, ceil_div(theirs.shape[0], kLikelyShare));
  }

  ValueId all;
  for (const ValueId value : b.features_in_target) all = all ? model.joined(all, value) : value;
  model.output(kFeatures, all);
}

}  // namespace anybit::llm
