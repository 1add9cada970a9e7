// The config and the tensors of a Llama, for the reports and the tests that make one from a seed.
#pragma once

#include <nlohmann/json.hpp>

#include "anybit/core/shape.hpp"
#include "core/text.hpp"

namespace anybit::report {

/// Its head is tied to its embedding.
struct ModelShape {
  std::string_view name;
  std::int64_t layers, width, inner, heads, kv_heads, vocabulary, context = 8192;
};

inline nlohmann::json config_of(const ModelShape& m) {
  return {{"model_type", "llama"},          {"num_hidden_layers", m.layers},
          {"hidden_size", m.width},         {"intermediate_size", m.inner},
          {"num_attention_heads", m.heads}, {"num_key_value_heads", m.kv_heads},
          {"vocab_size", m.vocabulary},     {"max_position_embeddings", m.context},
          {"tie_word_embeddings", true}};
}

struct Weight {
  std::string name, gguf_name;
  Shape shape;
};

inline std::vector<Weight> weights_of(const ModelShape& m) {
  const std::int64_t kv_width = m.width / m.heads * m.kv_heads;
  const std::vector<Weight> layer{{"input_layernorm", "attn_norm", {m.width}},
                                  {"post_attention_layernorm", "ffn_norm", {m.width}},
                                  {"self_attn.q_proj", "attn_q", {m.width, m.width}},
                                  {"self_attn.o_proj", "attn_output", {m.width, m.width}},
                                  {"self_attn.k_proj", "attn_k", {kv_width, m.width}},
                                  {"self_attn.v_proj", "attn_v", {kv_width, m.width}},
                                  {"mlp.gate_proj", "ffn_gate", {m.inner, m.width}},
                                  {"mlp.up_proj", "ffn_up", {m.inner, m.width}},
                                  {"mlp.down_proj", "ffn_down", {m.width, m.inner}}};
  std::vector<Weight> all{
      {"model.embed_tokens.weight", "token_embd.weight", {m.vocabulary, m.width}},
      {"model.norm.weight", "output_norm.weight", {m.width}}};
  for (std::int64_t i = 0; i < m.layers; ++i) {
    for (const auto& [name, gguf_name, shape] : layer) {
      all.push_back({concat("model.layers.", i, ".", name, ".weight"),
                     concat("blk.", i, ".", gguf_name, ".weight"), shape});
    }
  }
  return all;
}

}  // namespace anybit::report
