#include "io/gguf/config.hpp"

#include <algorithm>

#include "core/elements.hpp"

namespace anybit::io {

std::string JsonMembers::text() const {
  std::vector<std::string> parts;
  parts.reserve(members_.size());
  for (const auto& [name, value] : members_) parts.push_back(concat('"', name, "\": ", value));
  return concat("{", join(parts), "}");
}

GgufConfig::GgufConfig(std::string_view architecture, const GgufFile& file, GgufPlaces& tensors)
    : architecture_(architecture), metadata_(file.metadata()), tensors_(tensors) {
  const std::int64_t heads = size("attention.head_count");
  if (architecture != "deepseek2") expect("attention.value_length", head_size());

  const auto table = std::ranges::find(tensors_, "token_embd.weight",
                                       [](const auto& named) { return named.second.name; });
  if (table == tensors_.end() && architecture != "eagle3")
    throw FormatError(concat(file.source(), ": tensor token_embd.weight is missing"));
  std::vector<std::int64_t> end_tokens;
  for (const char* token : {"eos", "eot", "eom"}) {
    if (const Json id = metadata_[concat("tokenizer.ggml.", token, "_token_id")];
        id && id.number() <= INT32_MAX)
      end_tokens.push_back(id.integer(INT32_MIN, INT32_MAX));
  }
  for (const Json& id : metadata_["tokenizer.ggml.eos_token_ids"].items())  // Ollama's.
    end_tokens.push_back(id.integer(INT32_MIN, INT32_MAX));
  const bool gpt2 = architecture == "gpt2";
  const bool bert = architecture == "bert";
  const bool is_encoder = architecture.ends_with("bert") || architecture == "gemma-embedding";
  set("is_causal", key("attention.causal").boolean(!is_encoder));
  // The last kind is a reranker's, which pools with its classifier.
  if (const std::int64_t pooling = key("pooling_type").integer(-1, UINT32_MAX, 0); pooling > 0) {
    if (pooling > (has_tensor("classifier.weight") || has_tensor("score.weight") ? 4 : 3))
      throw Unsupported(concat(key("pooling_type").describe(), ", which is not supported"));
    set("pooling_type", pooling);
  }
  set("vocab_size", table != tensors_.end() ? table->second.shape.rows() : size("vocab_size"));
  set("max_position_embeddings", size("context_length"));
  set("num_hidden_layers", layers());
  set("hidden_size", size("embedding_length"));
  set("num_attention_heads", heads);
  set("num_key_value_heads", size("attention.head_count_kv", heads));
  set("head_dim", head_size());
  // A mixture need not have any dense layers.
  if (has_dense_layers() || !key("expert_count"))
    set(gpt2 ? "n_inner" : "intermediate_size", size("feed_forward_length"));
  set(gpt2 ? "layer_norm_epsilon" : "rms_norm_eps", norm_eps());
  set("attention_bias", has_tensor("model.layers.0.self_attn.o_proj.bias"));
  set("mlp_bias", has_tensor("model.layers.0.mlp.up_proj.bias"));
  set("tie_word_embeddings", !has_tensor("lm_head.weight"));
  set("eos_token_id", "[", join(end_tokens), "]");
  constexpr const char* kSuppressed = "tokenizer.ggml.suppress_tokens";
  if (metadata_.has(kSuppressed) && !metadata_[kSuppressed])
    throw Unsupported(concat(file.source(), ": the list ", kSuppressed, " is too long"));
  copy("suppress_tokens", metadata_[kSuppressed]);
  if (!gpt2 && !bert) read_rope();
}

std::int64_t GgufConfig::size(std::string_view name, std::optional<std::int64_t> fallback) const {
  const std::vector<Json> by_layer = key(name).items();
  const auto first = std::ranges::find_if(by_layer, [](const Json& n) { return n.text() != "0"; });
  return (first == by_layer.end() ? key(name) : *first).integer(1, 1 << 24, fallback);
}

std::int64_t GgufConfig::head_size() const {
  return size("attention.key_length", size("embedding_length") / size("attention.head_count"));
}

double GgufConfig::norm_eps() const {
  const Json of_rms = key("attention.layer_norm_rms_epsilon");
  const Json of_layer_norm = key("attention.layer_norm_epsilon");
  // For these, the converter takes the key's name from the config's, whatever the norm is.
  const bool centres = architecture_ == "gpt2" || architecture_.ends_with("bert") ||
                       architecture_.starts_with("nemotron");
  return (centres && (of_layer_norm || !of_rms) ? of_layer_norm : of_rms)
      .number(architecture_ == "gemma3" ? std::optional(1e-6) : std::nullopt);
}

bool GgufConfig::has_tensor_ending(std::string_view end) const {
  return std::ranges::any_of(tensors_,
                             [&](const auto& named) { return named.first.ends_with(end); });
}

void GgufConfig::expect(std::string_view name, std::int64_t usual) const {
  for (const Json& value : key(name).items()) {
    // A hybrid's layer may have no heads, or no feed-forward.
    if (value.number() == 0 &&
        (name.starts_with("attention.head_count") || name == "feed_forward_length"))
      continue;
    if (value.number() != static_cast<double>(usual))
      throw Unsupported(concat(value.describe(), ", but only ", usual, " is supported"));
  }
}

bool GgufConfig::take_factors(const std::string& tensor, const std::string& name) {
  const auto place = tensors_.extract(tensor + ".weight");
  if (!place) return false;
  const Tensor stored = place.mapped().file->tensor(place.mapped().name);
  std::vector<std::string> factors;
  for (std::int64_t i = 0; i < std::min<std::int64_t>(stored.size(), 4096); ++i)
    factors.push_back(
        concat(std::setprecision(9), std::isfinite(load(stored, i)) ? load(stored, i) : 0));
  rope.set(name, "[", join(factors), "]");
  return true;
}

void GgufConfig::read_rope() {
  const double factor = key("rope.scaling.factor").number(key("rope.scale_linear").number(0));
  std::string type = key("rope.scaling.type").string(architecture_ == "gptoss" ? "yarn" : "linear");
  const bool scaled = type != "none" && factor != 0 && factor != 1;
  if (!scaled && (type == "none" || type == "linear" || type == "yarn")) type = "default";
  // Llama 3's scaling is stored as its result.
  if (!take_factors("rope_freqs", "rope_freqs")) rope.set("rope_freqs", "[]");
  rope.set("factor", factor).set("rope_theta", key("rope.freq_base").number(10000));
  if (take_factors("rope_factors_long", "long_factor") &&
      take_factors("rope_factors_short", "short_factor")) {
    if (scaled) expect("rope.scaling.factor", 1);  // llama.cpp would divide by both.
    type = "longrope";
    rope.set("attention_factor", key("rope.scaling.attn_factor").number(1));
  } else {
    expect("rope.scaling.attn_factor", 1);
  }
  if (type == "yarn") {
    // llama.cpp reads none of the keys that begin so. These three are transformers' own settings.
    // yarn_attn_factor is not: the converter also fills it from a key that transformers ignores.
    for (const char* name : {"beta_fast", "beta_slow", "truncate"})
      rope.copy(name, key(concat("rope.scaling.yarn_", name)));
  }
  if (type == "yarn" || type == "longrope") {
    rope.set("original_max_position_embeddings",
             size("rope.scaling.original_context_length", size("context_length")));
  }
  rope.set("rope_type", io::quoted(type));
  if (architecture_ == "deepseek2" || architecture_.starts_with("nemotron")) return;
  const bool partial = architecture_ == "phi3" || architecture_ == "glm4moe" ||
                       architecture_ == "qwen3next" || architecture_ == "qwen4exp" ||
                       architecture_.starts_with("qwen35");
  if (partial) rope.set("partial_rotary_factor", 1);
  // Half an element more, so that rounding down gives the count again.
  if (const std::int64_t turned = size("rope.dimension_count", head_size());
      turned != head_size()) {
    if (!partial) expect("rope.dimension_count", head_size());
    rope.set("partial_rotary_factor",
             (static_cast<double>(turned) + 0.5) / static_cast<double>(head_size()));
  }
}

void GgufConfig::split(const char* whole, const char* upper, const char* lower, std::int64_t rows) {
  for (std::int64_t i = 0; i < size("block_count"); ++i) {
    const std::string layer = concat("model.layers.", i, ".");
    const auto found = tensors_.find(layer + whole);
    if (found == tensors_.end() || found->second.shape.rank() != 2 ||
        found->second.shape[0] <= rows)
      continue;
    const GgufPlace place = tensors_.extract(found).mapped();
    tensors_[layer + upper] = place.part(0, place.shape[0] - rows);
    tensors_[layer + lower] = place.part(place.shape[0] - rows, rows);
  }
}

void GgufConfig::read_experts(std::optional<std::int64_t> width) {
  has_experts_ = true;
  set("num_experts", size("expert_count"));
  set("num_experts_per_tok", size("expert_used_count"));
  expect("expert_used_count", size("expert_used_count"));
  if (!has_groups_ && key("expert_group_count").number(0) != 0) expect("expert_group_count", 1);
  if (!width && !key("expert_feed_forward_length") && has_dense_layers())
    width = size("feed_forward_length") / size("expert_used_count");
  set("moe_intermediate_size", size("expert_feed_forward_length", width));
}

void GgufConfig::read_sigmoid_experts() {
  constexpr std::int64_t kSigmoid = 2;
  expect("expert_gating_func", kSigmoid);
  has_groups_ = true;
  read_experts();
  set("n_routed_experts", size("expert_count"))
      .set("norm_topk_prob", key("expert_weights_norm").boolean(false));
  const double scale = key("expert_weights_scale").number(0);
  set("routed_scaling_factor", scale == 0 ? 1 : scale);
  const std::int64_t groups =
      std::max<std::int64_t>(key("expert_group_count").integer(0, 1 << 24, 1), 1);
  set("n_group", groups)
      .set("topk_group", groups == 1 ? 1 : size("expert_group_used_count", groups));
}

void GgufConfig::read_rope_of_windows() {
  JsonMembers sliding;
  sliding.set("rope_theta",
              key("rope.freq_base_swa").number(key("rope.local.freq_base").number(10000)));
  JsonMembers both;
  both.set("full_attention", rope.text()).set("sliding_attention", sliding.text());
  set("rope_parameters", both.text());
}

void GgufConfig::expect_one_rope() const {
  if (const Json base = key("rope.freq_base_swa");
      base && base.number() != key("rope.freq_base").number(10000))
    throw Unsupported(concat(base.describe(), ", but only rope.freq_base is supported"));
}

std::vector<bool> GgufConfig::read_sliding_layers(std::int64_t period) {
  const std::int64_t window = key("attention.sliding_window").integer(0, 1 << 24, 0);
  const Json pattern = key("attention.sliding_window_pattern");
  const std::vector<Json> listed = pattern.items();
  if (listed.size() == 1) period = pattern.integer(0, 4096);
  if (listed.size() > 1 && std::ssize(listed) != layers())
    pattern.reject("one item for each layer");
  std::vector<bool> slides;
  std::vector<std::string_view> types;
  for (std::int64_t i = 0; i < layers(); ++i) {
    const bool marked =
        listed.size() > 1 ? listed[slides.size()].boolean() : period == 0 || (i + 1) % period != 0;
    slides.push_back(marked && window > 0);
    types.emplace_back(slides.back() ? R"("sliding_attention")" : R"("full_attention")");
  }
  if (window > 0) set("sliding_window", window);
  set("layer_types", "[", join(types), "]");
  return slides;
}

std::string GgufConfig::finish() {
  if (!has_experts_) expect("expert_count", 0);
  expect("attention.head_count", size("attention.head_count"));
  if (!has_sizes_by_layer) {
    expect("attention.head_count_kv", size("attention.head_count_kv", 0));
    if (has_dense_layers()) expect("feed_forward_length", size("feed_forward_length"));
  }
  if (!has("rope_parameters")) set("rope_parameters", rope.text());
  return text();
}

}  // namespace anybit::io
