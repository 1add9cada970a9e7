// The settings of the families in which every layer has attention.
#include "io/gguf/families/settings.hpp"

namespace anybit::io {
namespace {

/// The cap on the logits, unless it is 0.
void read_cap(GgufConfig& c, double usual_cap) {
  if (const double cap = c.key("final_logit_softcapping").number(usual_cap); cap != 0)
    c.set("final_logit_softcapping", cap);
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

/// No file says this. Like llama.cpp, we know the one size of Gemma that differs by its layers.
void read_query_scale(GgufConfig& c, std::int64_t layers_of_27b) {
  c.set("query_pre_attn_scalar", c.layers() == layers_of_27b
                                     ? c.size("embedding_length") / c.size("attention.head_count")
                                     : c.head_size());
}

/// What DeepSeek's and GLM's mixtures share.
void read_shared_and_routed_experts(GgufConfig& c) {
  c.read_sigmoid_experts();
  c.set("first_k_dense_replace", c.key("leading_dense_block_count").integer(0, 4096, 0));
  c.set("n_shared_experts", c.key("expert_shared_count").integer(0, 256, 0));
}

}  // namespace

void configure_window(GgufConfig& c) {
  const std::int64_t window = c.key("attention.sliding_window").integer(0, 1 << 24, 0);
  if (window != 0) c.set("sliding_window", window);
}

/// Mistral's and Mixtral's files say llama.
void configure_llama(GgufConfig& c) {
  configure_window(c);
  if (c.has("sliding_window")) c.set("model_type", R"("mistral")");
  if (c.key("expert_count").number(0) == 0) return;
  c.read_experts(c.size("feed_forward_length"));
  c.set("model_type", R"("mixtral")");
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
  c.expect_one_rope();
  if (!c.rope.has("truncate")) c.rope.set("truncate", false);  // The first files do not say.
}

void configure_gemma3(GgufConfig& c) {
  c.read_sliding_layers(6);
  read_ollamas_gemma3_rope(c);
  read_cap(c, 0);
  c.read_rope_of_windows();
  c.set("norms_include_one", true);
  read_query_scale(c, 62);
}

void configure_gemma4(GgufConfig& c) {
  c.set("sliding_window", c.size("attention.sliding_window"));
  const std::vector<bool> slides = c.read_sliding_layers(6);
  if (const Json pattern = c.key("attention.sliding_window_pattern"); !pattern || slides.back())
    pattern.reject("a list in which the last layer does not slide");
  read_cap(c, 30);
  c.read_rope_of_windows();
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

void configure_gemma4_assistant(GgufConfig& c) {
  configure_gemma4(c);
  c.set("backbone_hidden_size", c.size("embedding_length_out"));
}

void configure_eagle3(GgufConfig& c) {
  c.set("draft_vocab_size", c.rows_of("lm_head.weight", c.size("vocab_size")));
  c.copy("eagle_aux_hidden_state_layer_ids", c.key("target_layers"));
  for (const char* key : {"target_hidden_size", "norm_before_residual", "norm_before_fc"})
    c.copy(key, c.key(key));
}

void configure_gemma2(GgufConfig& c) {
  c.set("sliding_window", c.size("attention.sliding_window", 4096));
  if (c.key("attention.sliding_window")) c.read_sliding_layers(2);
  c.set("attn_logit_softcapping", c.key("attn_logit_softcapping").number(50));
  read_cap(c, 30);
  c.set("norms_include_one", true);
  read_query_scale(c, 46);
}

void configure_embedding_gemma(GgufConfig& c) {
  c.read_sliding_layers(6);
  c.read_rope_of_windows();
  c.set("architectures", R"(["Gemma3TextModel"])").set("use_bidirectional_attention", true);
  c.set("norms_include_one", true).set("query_pre_attn_scalar", c.head_size());
  std::vector<std::string> modules;
  for (const char* name : {"2_Dense.linear.weight", "3_Dense.linear.weight"}) {
    if (c.has_tensor(name))
      modules.push_back(
          concat(R"({"bias": false, "activation_function": "Identity", "out_features": )",
                 c.rows_of(name, 1), "}"));
  }
  c.set("dense_modules", "[", join(modules), "]");
}

void configure_muse_glimmer(GgufConfig& c) {
  const std::vector<bool> slides = c.read_sliding_layers(4);
  c.set("layer_rope_theta", "[", join(std::vector<int>(slides.begin(), slides.end())), "]");
  c.expect_one_rope();
  read_cap(c, 30);
  c.set("output_multiplier", c.key("logit_scale").number()).set("norms_include_one", true);
}

void configure_mistral3(GgufConfig& c) {
  configure_window(c);
  c.rope.copy("llama_4_scaling_beta", c.key("attention.temperature_scale"));
  c.rope.set("mscale", 1).copy("mscale_all_dim", c.key("rope.scaling.yarn_log_multiplier"));
}

/// GLM's smaller mixture has this name too. DeepSeek-V2, which has another router, is refused.
void configure_deepseek(GgufConfig& c) {
  // The first files of GLM-4.7-Flash do not say, but only a sigmoid has a bias.
  if (!c.has_tensor_ending("e_score_correction_bias") && !c.key("expert_gating_func"))
    throw Unsupported(
        concat(c.key("expert_gating_func").describe(), ", but only a sigmoid is supported"));
  read_shared_and_routed_experts(c);
  c.key("attention.temperature_scale").refuse_if_set();
  const std::int64_t turned = c.size("rope.dimension_count");
  c.set("qk_rope_head_dim", turned).set("kv_lora_rank", c.size("attention.kv_lora_rank"));
  c.set("qk_nope_head_dim", c.size("attention.key_length_mla", c.head_size()) - turned);
  c.set("v_head_dim", c.size("attention.value_length_mla", c.size("attention.value_length")));
  const bool has_rank = c.has_tensor_ending("q_a_proj.weight");
  c.set("q_lora_rank", has_rank ? concat(c.size("attention.q_lora_rank")) : "null");
  // The converter has multiplied it by 0.1, in float32.
  const double weight =
      static_cast<float>(10 * c.key("rope.scaling.yarn_log_multiplier").number(0));
  c.rope.set("mscale", weight).set("mscale_all_dim", weight);
}

void configure_glm4_moe(GgufConfig& c) {
  c.key("rope.dimension_sections").refuse_if_set();
  read_shared_and_routed_experts(c);
  c.set("attention_bias", c.has_tensor_ending("q_proj.bias"));
  c.set("use_qk_norm", c.has_tensor_ending("q_norm.weight"));
}

}  // namespace anybit::io
