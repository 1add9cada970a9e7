#include "io/gguf/architectures.hpp"

#include <algorithm>
#include <cmath>

#include "core/portable_math.hpp"
#include "io/gguf/row_orders.hpp"

namespace anybit::io {
namespace {

constexpr auto kLlamaNames =
    std::to_array<Renamed>({{"token_embd", "model.embed_tokens"},
                            {"output_norm", "model.norm"},
                            {"output", "lm_head"},
                            {"blk", "model.layers"},
                            {"attn_norm", "input_layernorm"},
                            {"attn_q", "self_attn.q_proj"},
                            {"attn_k", "self_attn.k_proj"},
                            {"attn_v", "self_attn.v_proj"},
                            {"attn_q_norm", "self_attn.q_norm"},
                            {"attn_k_norm", "self_attn.k_norm"},
                            {"attn_output", "self_attn.o_proj"},
                            {"ffn_norm", "post_attention_layernorm"},
                            {"ffn_gate", "mlp.gate_proj"},
                            {"ffn_up", "mlp.up_proj"},
                            {"ffn_down", "mlp.down_proj"},
                            {"ffn_gate_inp", "mlp.gate"},
                            {"ffn_gate_exps", "mlp.experts.gate_proj"},
                            {"ffn_up_exps", "mlp.experts.up_proj"},
                            {"ffn_gate_up_exps", "mlp.experts.gate_up_proj"},
                            {"ffn_down_exps", "mlp.experts.down_proj"}});

constexpr auto kGpt2Names = std::to_array<Renamed>({{"token_embd", "transformer.wte"},
                                                    {"position_embd", "transformer.wpe"},
                                                    {"output_norm", "transformer.ln_f"},
                                                    {"blk", "transformer.h"},
                                                    {"attn_norm", "ln_1"},
                                                    {"attn_qkv", "attn.c_attn"},
                                                    {"attn_output", "attn.c_proj"},
                                                    {"ffn_norm", "ln_2"},
                                                    {"ffn_up", "mlp.c_fc"},
                                                    {"ffn_down", "mlp.c_proj"}});

constexpr auto kPhi3Names =
    std::to_array<Renamed>({{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}});

constexpr auto kGptOssNames =
    std::to_array<Renamed>({{"post_attention_norm", "post_attention_layernorm"},
                            {"attn_sinks.weight", "self_attn.sinks"},
                            {"attn_sinks", "self_attn.sinks"},
                            {"attn_output", "self_attn.o_proj"},
                            {"attn_out", "self_attn.o_proj"},
                            {"ffn_gate_inp", "mlp.router"}});

constexpr auto kQwen3Names = std::to_array<Renamed>({{"cls.output.weight", "score.weight"}});

constexpr auto kGemmaNames =
    std::to_array<Renamed>({{"post_attention_norm", "post_attention_layernorm"},
                            {"ffn_norm", "pre_feedforward_layernorm"},
                            {"post_ffw_norm", "post_feedforward_layernorm"},
                            {"layer_output_scale.weight", "layer_scalar"},
                            {"per_layer_token_embd", "model.embed_tokens_per_layer"},
                            {"per_layer_model_proj", "model.per_layer_model_projection"},
                            {"per_layer_proj_norm", "model.per_layer_projection_norm"},
                            {"inp_gate", "per_layer_input_gate"},
                            {"proj", "per_layer_projection"},
                            {"post_norm", "post_per_layer_input_norm"},
                            {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
                            {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
                            {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
                            {"ffn_gate_inp", "router.proj"},
                            {"ffn_gate_inp.scale", "router.scale"},
                            {"ffn_down_exps.scale", "router.per_expert_scale"},
                            {"ffn_gate_inp.per_expert_scale", "router.per_expert_scale"},
                            {"ffn_gate_exps", "experts.gate_proj"},
                            {"ffn_up_exps", "experts.up_proj"},
                            {"ffn_gate_up_exps", "experts.gate_up_proj"},
                            {"ffn_down_exps", "experts.down_proj"}});

constexpr auto kQwen35Names =
    std::to_array<Renamed>({{"post_attention_norm", "post_attention_layernorm"},
                            {"attn_qkv", "linear_attn.in_proj_qkv"},
                            {"attn_gate", "linear_attn.in_proj_z"},
                            {"ssm_alpha", "linear_attn.in_proj_a"},
                            {"ssm_beta", "linear_attn.in_proj_b"},
                            {"ssm_conv1d", "linear_attn.conv1d"},
                            {"ssm_a", "linear_attn.A_log"},
                            {"ssm_dt.bias", "linear_attn.dt_bias"},
                            {"ssm_dt", "linear_attn.dt_bias"},
                            {"ssm_norm", "linear_attn.norm"},
                            {"ssm_out", "linear_attn.out_proj"},
                            {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
                            {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
                            {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
                            {"ffn_down_shexp", "mlp.shared_expert.down_proj"}});

constexpr auto kBertNames =
    std::to_array<Renamed>({{"token_embd", "bert.embeddings.word_embeddings"},
                            {"token_types", "bert.embeddings.token_type_embeddings"},
                            {"position_embd", "bert.embeddings.position_embeddings"},
                            {"token_embd_norm", "bert.embeddings.LayerNorm"},
                            {"blk", "bert.encoder.layer"},
                            {"attn_q", "attention.self.query"},
                            {"attn_k", "attention.self.key"},
                            {"attn_v", "attention.self.value"},
                            {"attn_output", "attention.output.dense"},
                            {"attn_output_norm", "attention.output.LayerNorm"},
                            {"ffn_up", "intermediate.dense"},
                            {"ffn_down", "output.dense"},
                            {"layer_output_norm", "output.LayerNorm"},
                            {"cls", "bert.pooler.dense"},
                            {"cls.output.weight", "classifier.weight"},
                            {"cls.output.bias", "classifier.bias"}});

void configure_window(GgufConfig& c) {
  const std::int64_t window = c.key("attention.sliding_window").integer(0, 1 << 24, 0);
  if (window != 0) c.set("sliding_window", window);
}

/// Mistral's files say llama.
void configure_llama(GgufConfig& c) {
  configure_window(c);
  if (c.has("sliding_window")) c.set("model_type", R"("mistral")");
}

void configure_smollm3(GgufConfig& c) {
  std::vector<int> rotates;
  for (const Json& item : c.key("attention.rope_pattern").items())
    rotates.push_back(item.boolean() ? 1 : 0);
  if (!rotates.empty()) c.set("no_rope_layers", "[", join(rotates), "]");
}

/// A reranker has the head's rows for "yes" and "no" as a classifier.
void configure_qwen3(GgufConfig& c) {
  if (!c.has_tensor("score.weight")) return;
  c.set("architectures", R"(["Qwen3ForSequenceClassification"])")
      .set("num_labels", c.rows_of("score.weight", 1));
}

void configure_qwen3_moe(GgufConfig& c) {
  c.read_experts();
  c.set("norm_topk_prob", true);
}

/// Rope's pairs take turns among a picture's three coordinates, which in a text are all the
/// position. llama.cpp does not turn a pair whose coordinate has had its share.
void expect_all_pairs_to_turn(const GgufConfig& c) {
  const Json sections = c.key("rope.dimension_sections");
  std::vector<std::int64_t> shares;
  for (const Json& share : sections.items()) shares.push_back(share.integer(0, 1 << 16));
  shares.resize(4);
  const std::int64_t round = shares[0] + shares[1] + shares[2] + shares[3];
  const std::int64_t pairs = c.size("rope.dimension_count", c.head_size()) / 2;
  for (std::int64_t pair = 0; pair < std::min(round, pairs); ++pair) {
    if (pair >= 3 * shares[static_cast<std::size_t>(pair % 3)])
      throw Unsupported(concat(sections.describe(), ", which leaves pairs unturned"));
  }
}

void configure_qwen35(GgufConfig& c) {
  expect_all_pairs_to_turn(c);
  const std::int64_t key_heads = c.size("ssm.group_count");
  const std::int64_t heads = c.size("ssm.time_step_rank");
  const std::int64_t value_size = c.size("ssm.inner_size") / heads;
  c.set("linear_num_key_heads", key_heads).set("linear_num_value_heads", heads);
  c.set("linear_key_head_dim", c.size("ssm.state_size")).set("linear_value_head_dim", value_size);
  c.set("linear_conv_kernel_dim", c.size("ssm.conv_kernel")).set("norms_include_one", true);
  std::vector<std::string_view> types;
  for (std::int64_t i = 0; i < c.layers(); ++i) {
    const bool recurrent = c.has_tensor(concat("model.layers.", i, ".linear_attn.A_log"));
    types.emplace_back(recurrent ? R"("linear_attention")" : R"("full_attention")");
  }
  c.set("layer_types", "[", join(types), "]");

  // Newer files join the matrices that read the same input.
  c.split("attn_qkv_gate.weight", "linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight",
          heads * value_size);
  c.split("ssm_beta_alpha.weight", "linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight",
          heads);
  for_each_tensor(c.tensors(), "A_log", [](GgufPlace& place) {
    place.restore = [](double x) { return portable::log(-x); };
    place.convert = [](double x) { return -portable::exp(x); };
  });
  for_each_tensor(c.tensors(), "conv1d.weight", [](GgufPlace& place) {
    place.shape = {place.shape.rows(), 1, place.shape.columns()};
  });
}

void configure_qwen35_moe(GgufConfig& c) {
  configure_qwen35(c);
  c.read_experts();
  const char* width = "expert_shared_feed_forward_length";
  c.set("shared_expert_intermediate_size",
        c.size(c.key(width) || !c.has_dense_layers() ? width : "feed_forward_length"));
  for_each_tensor(c.tensors(), "shared_expert_gate.weight",
                  [](GgufPlace& place) { place.shape = {1, place.shape.size()}; });
}

void configure_gpt_oss(GgufConfig& c) {
  // Ollama's first files have the experts' width in no key.
  const auto gates = c.tensors().find("model.layers.0.mlp.experts.gate_proj.weight");
  const bool stacked = gates != c.tensors().end() && gates->second.shape.rank() == 3;
  const std::int64_t width = c.size("expert_feed_forward_length",
                                    stacked ? std::optional(gates->second.shape[1]) : std::nullopt);
  c.read_experts(width);
  c.set("intermediate_size", width);
  c.set("sliding_window", c.size("attention.sliding_window"));
  c.read_sliding_layers(2);
  if (const Json base = c.key("rope.freq_base_swa");
      base && base.number() != c.key("rope.freq_base").number(10000))
    throw Unsupported(concat(base.describe(), ", but only rope.freq_base is supported"));
  if (!c.rope.has("truncate")) c.rope.set("truncate", false);  // The first files do not say.
}

/// What both Gemmas have: a rope for the windows, and a cap on the logits unless it is 0.
void configure_gemma(GgufConfig& c, double usual_cap) {
  if (const double cap = c.key("final_logit_softcapping").number(usual_cap); cap != 0)
    c.set("final_logit_softcapping", cap);
  JsonMembers sliding;
  sliding.set("rope_theta",
              c.key("rope.freq_base_swa").number(c.key("rope.local.freq_base").number(10000)));
  JsonMembers both;
  both.set("full_attention", c.rope.text()).set("sliding_attention", sliding.text());
  c.set("rope_parameters", both.text());
}

/// Ollama's converter has other names for Gemma 3's rope, and leaves out what its runner assumes.
void read_ollamas_gemma3_rope(GgufConfig& c) {
  if (!c.key("rope.global.freq_base") && !c.key("rope.local.freq_base") &&
      c.key("attention.layer_norm_rms_epsilon") && !c.key("mm.tokens_per_image") &&
      !c.metadata()["tokenizer.ggml.add_padding_token"] &&
      !c.metadata()["tokenizer.ggml.add_unknown_token"])
    return;
  c.rope.set("rope_theta",
             c.key("rope.freq_base").number(c.key("rope.global.freq_base").number(1e6)));
  // All sizes but the smallest, whose context is shorter.
  if (c.size("context_length") >= 131072 && c.key("rope.scaling.type").string("linear") == "linear")
    c.rope.set("rope_type", R"("linear")").set("factor", c.key("rope.scaling.factor").number(8));
}

void configure_gemma3(GgufConfig& c) {
  c.read_sliding_layers(6);
  read_ollamas_gemma3_rope(c);
  configure_gemma(c, 0);
  c.set("norms_include_one", true);
  // No file says this. Like llama.cpp, we know the one size that differs by its layers.
  constexpr std::int64_t kLayersOf27B = 62;
  c.set("query_pre_attn_scalar", c.layers() == kLayersOf27B
                                     ? c.size("embedding_length") / c.size("attention.head_count")
                                     : c.head_size());
}

void configure_gemma4(GgufConfig& c) {
  c.set("sliding_window", c.size("attention.sliding_window"));
  const std::vector<bool> slides = c.read_sliding_layers(6);
  if (const Json pattern = c.key("attention.sliding_window_pattern"); !pattern || slides.back())
    pattern.reject("a list in which the last layer does not slide");
  configure_gemma(c, 30);
  const std::int64_t window_head_size = c.size("attention.key_length_swa");
  c.expect("attention.value_length_swa", window_head_size);
  c.expect("rope.dimension_count_swa", window_head_size);
  c.has_sizes_by_layer = true;
  JsonMembers by_layer;
  for (std::size_t i = 0; i < slides.size(); ++i) {
    JsonMembers own;
    own.set("head_dim", slides[i] ? window_head_size : c.head_size());
    for (const auto& [key, name] : {std::pair{"attention.head_count_kv", "num_key_value_heads"},
                                    {"feed_forward_length", "intermediate_size"}}) {
      if (const std::vector<Json> items = c.key(key).items(); i < items.size())
        own.copy(name, items[i]);
    }
    by_layer.set(concat(i), own.text());
    const std::string attention = concat("model.layers.", i, ".self_attn.");
    if (c.has_tensor(attention + "k_proj.weight") && !c.has_tensor(attention + "v_proj.weight"))
      c.set("attention_k_eq_v", true);
  }
  c.set("per_layer_config", by_layer.text());
  c.copy("num_kv_shared_layers", c.key("attention.shared_kv_layers"));
  c.set("hidden_size_per_layer_input",
        c.key("embedding_length_per_layer_input").integer(0, 1 << 24, 0));
  c.set("vocab_size_per_layer_input", c.rows_of("model.embed_tokens_per_layer.weight", 1));
  if (c.key("expert_count").number(0) == 0) return;
  c.read_experts();
  c.set("enable_moe_block", true).set("top_k_experts", c.size("expert_used_count"));
}

/// XLM-RoBERTa's files say bert too, and lack the positions before its first.
void configure_bert(GgufConfig& c) {
  c.set("layer_norm_eps", c.key("attention.layer_norm_epsilon").number());
  for (const char* matrix : {"token_type_embeddings.weight", "classifier.weight"})
    for_each_tensor(c.tensors(), matrix, [](GgufPlace& place) {
      place.shape = {place.shape.rows(), place.shape.columns()};
    });
  c.set("type_vocab_size", c.rows_of("bert.embeddings.token_type_embeddings.weight", 1));
  if (!c.has_tensor("classifier.weight")) return;
  c.expect("classifier.pooling_type", 2);  // The first token's row.
  if (const Json activation = c.key("classifier.activation"))
    activation.refuse_unless_one_of({"tanh"});
  c.set("architectures", R"(["BertForSequenceClassification"])")
      .set("num_labels", c.rows_of("classifier.weight", 1));
}

constexpr auto kGgufArchitectures = std::to_array<GgufArchitecture>({
    {"llama", "llama", {}, configure_llama, undo_interleaving},
    {"qwen2", "qwen2"},
    {"qwen3", "qwen3", kQwen3Names, configure_qwen3},
    {"gpt2", "gpt2", kGpt2Names, nullptr, nullptr, 0},
    {"qwen3moe", "qwen3_moe", {}, configure_qwen3_moe},
    {"qwen35", "qwen3_5_text", kQwen35Names, configure_qwen35, undo_order_of_value_heads, 2},
    {"qwen35moe", "qwen3_5_moe_text", kQwen35Names, configure_qwen35_moe, undo_order_of_value_heads,
     2},
    {"gemma3", "gemma3_text", kGemmaNames, configure_gemma3},
    {"gemma4", "gemma4_text", kGemmaNames, configure_gemma4},
    {"gpt-oss", "gpt_oss", kGptOssNames, configure_gpt_oss},
    {"gptoss", "gpt_oss", kGptOssNames, configure_gpt_oss},  // As Ollama spells it.
    {"phi3", "phi3", kPhi3Names, configure_window, nullptr, 0},
    {"smollm3", "smollm3", {}, configure_smollm3, undo_interleaving},
    {"bert", "bert", kBertNames, configure_bert},
});

}  // namespace

// Part by part, between the dots, unless a name with a dot says what its whole end becomes.
std::string GgufArchitecture::renamed(std::string_view tensor) const {
  const auto ours = [&](std::string_view gguf) {
    for (const std::span<const Renamed> table : {names, std::span<const Renamed>(kLlamaNames)}) {
      const auto found = std::ranges::find(table, gguf, &Renamed::gguf);
      if (found != table.end()) return found->ours;
    }
    return gguf;
  };
  std::string result;
  for (std::size_t dot = tensor.find('.'); dot != std::string_view::npos && ours(tensor) == tensor;
       dot = tensor.find('.')) {
    result.append(ours(tensor.substr(0, dot))).append(".");
    tensor.remove_prefix(dot + 1);
  }
  return result.append(ours(tensor));
}

std::string GgufArchitecture::name_in_gguf(std::string_view tensor) const {
  std::string dotted = concat(".", tensor, ".");
  for (const std::span<const Renamed> table : {names, std::span<const Renamed>(kLlamaNames)}) {
    for (const Renamed& part : table) {
      if (const std::size_t at = dotted.find(concat(".", part.ours, ".")); at != std::string::npos)
        dotted.replace(at + 1, part.ours.size(), part.gguf);
    }
  }
  return dotted.substr(1, dotted.size() - 2);
}

const GgufArchitecture* gguf_architecture_for(const std::string& model_type) {
  for (const GgufArchitecture& architecture : kGgufArchitectures) {
    if (architecture.model_type == (model_type == "mistral" ? "llama" : model_type) ||
        architecture.model_type == model_type + "_text")
      return &architecture;
  }
  return nullptr;
}

const GgufArchitecture& find_gguf_architecture(const GgufFile& file) {
  const std::string name = file.metadata()["general.architecture"].string();
  std::vector<std::string_view> supported;
  for (const GgufArchitecture& architecture : kGgufArchitectures) {
    if (architecture.name == name) return architecture;
    supported.push_back(architecture.name);
  }
  throw Unsupported(concat(file.source(), ": general.architecture is ",
                           io::quoted(name.substr(0, 60)),
                           ", but the supported architectures in GGUF are: ", join(supported),
                           "; run this model with llama.cpp"));
}

std::string write_config(const GgufArchitecture& architecture, const GgufFile& file,
                         GgufPlaces& tensors) {
  GgufConfig config(architecture.name, file, tensors);
  config.set("model_type", '"', architecture.model_type, '"');
  if (architecture.configure != nullptr) architecture.configure(config);
  return config.finish();
}

}  // namespace anybit::io
