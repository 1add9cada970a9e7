#include "io/gguf/architectures.hpp"

#include <algorithm>

namespace anybit::io {
namespace {

constexpr auto kLlamaNames = std::to_array<Renamed>({{"token_embd", "model.embed_tokens"},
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
                            {"ffn_gate_inp", "mlp.router"}});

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
                            {"ffn_gate_exps", "experts.gate_proj"},
                            {"ffn_up_exps", "experts.up_proj"},
                            {"ffn_gate_up_exps", "experts.gate_up_proj"},
                            {"ffn_down_exps", "experts.down_proj"}});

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

void configure_qwen3_moe(GgufConfig& c) {
  c.read_experts();
  c.set("norm_topk_prob", true);
}

void configure_gpt_oss(GgufConfig& c) {
  c.read_experts();
  c.read_sliding_layers(2);
  if (!c.rope.has("truncate")) c.rope.set("truncate", false);  // The first files do not say.
}

void set_rope_of_windows(GgufConfig& c) {
  JsonMembers sliding;
  sliding.set("rope_theta", c.key("rope.freq_base_swa").number(10000));
  JsonMembers both;
  both.set("full_attention", c.rope.text()).set("sliding_attention", sliding.text());
  c.set("rope_parameters", both.text());
}

void configure_gemma3(GgufConfig& c) {
  c.read_sliding_layers(6);
  set_rope_of_windows(c);
  c.set("norms_include_one", true);
  // No file says this. Like llama.cpp, we know the one size that differs by its layers.
  constexpr std::int64_t kLayersOf27B = 62;
  c.set("query_pre_attn_scalar", c.layers() == kLayersOf27B
                                     ? c.size("embedding_length") / c.size("attention.head_count")
                                     : c.head_size());
}

void configure_gemma4(GgufConfig& c) {
  const std::vector<bool> slides = c.read_sliding_layers(6);
  set_rope_of_windows(c);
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
      if (const std::vector<Json> items = c.key(key).items(); i < items.size()) own.copy(name, items[i]);
    }
    by_layer.set(concat(i), own.text());
    const std::string attention = concat("model.layers.", i, ".self_attn.");
    if (c.has_tensor(attention + "k_proj.weight") && !c.has_tensor(attention + "v_proj.weight"))
      c.set("attention_k_eq_v", true);
  }
  c.set("per_layer_config", by_layer.text());
  c.copy("num_kv_shared_layers", c.key("attention.shared_kv_layers"));
  c.set("hidden_size_per_layer_input", c.key("embedding_length_per_layer_input").integer(0, 1 << 24, 0));
  c.set("vocab_size_per_layer_input", c.rows_of("model.embed_tokens_per_layer.weight", 1));
  if (c.key("expert_count").number(0) == 0) return;
  c.read_experts();
  c.set("enable_moe_block", true).set("top_k_experts", c.size("expert_used_count"));
}

constexpr auto kGgufArchitectures = std::to_array<GgufArchitecture>({
    {"llama", "llama", {}, configure_llama, true},
    {"qwen2", "qwen2"},
    {"qwen3", "qwen3"},
    {"gpt2", "gpt2", kGpt2Names},
    {"qwen3moe", "qwen3_moe", {}, configure_qwen3_moe},
    {"gemma3", "gemma3_text", kGemmaNames, configure_gemma3},
    {"gemma4", "gemma4_text", kGemmaNames, configure_gemma4},
    {"gpt-oss", "gpt_oss", kGptOssNames, configure_gpt_oss},
    {"phi3", "phi3", kPhi3Names, configure_window},
    {"smollm3", "smollm3", {}, configure_smollm3, true},
});

}  // namespace

std::optional<std::string_view> GgufArchitecture::our_name(std::string_view gguf) const {
  for (const std::span<const Renamed> table : {names, std::span<const Renamed>(kLlamaNames)}) {
    const auto found = std::ranges::find(table, gguf, &Renamed::gguf);
    if (found != table.end()) return found->ours;
  }
  return std::nullopt;
}

const GgufArchitecture& find_gguf_architecture(const std::string& name, const std::string& source) {
  std::vector<std::string_view> supported;
  for (const GgufArchitecture& architecture : kGgufArchitectures) {
    if (architecture.name == name) return architecture;
    supported.push_back(architecture.name);
  }
  throw Unsupported(concat(source, ": general.architecture is ", io::quoted(name.substr(0, 60)),
                           ", but the supported architectures in GGUF are: ", join(supported),
                           "; run this model with llama.cpp"));
}

std::string write_config(const GgufArchitecture& architecture, const GgufFile& file,
                         GgufConfig::Tensors& tensors) {
  GgufConfig config(architecture.name, file, tensors);
  config.set("model_type", '"', architecture.model_type, '"');
  if (architecture.configure != nullptr) architecture.configure(config);
  return config.finish();
}

}  // namespace anybit::io
