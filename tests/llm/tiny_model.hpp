#pragma once

#include <nlohmann/json.hpp>

#include "io/safetensors_bytes.hpp"
#include "testing.hpp"

namespace anybit::llm {

/// A two-layer Llama checkpoint with seeded weights.
class TinyModel {
 public:
  static constexpr std::int64_t kVocab = 101;
  static constexpr std::int64_t kContext = 700;

  TinyModel() {
    folder_.write("config.json", R"({"model_type": "llama", "hidden_size": 64, "vocab_size": 101,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 192,
        "max_position_embeddings": 700, "tie_word_embeddings": true, "eos_token_id": 2})");
    folder_.write("generation_config.json", R"({"eos_token_id": [2, 5]})");
    add("model.embed_tokens", {kVocab, 64});
    add("model.norm", {64});
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      for (const char* name : {"input_layernorm", "post_attention_layernorm"})
        add(layer + name, {64});
      for (const char* name : {"self_attn.q_proj", "self_attn.o_proj"}) add(layer + name, {64, 64});
      for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"}) add(layer + name, {32, 64});
      for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(layer + name, {192, 64});
      add(layer + "mlp.down_proj", {64, 192});
    }
    std::string header = header_.dump();
    header.resize(header.size() / 8 * 8 + 8, ' ');
    folder_.write("model.safetensors", safetensors_bytes(header, data_));
  }

  const std::filesystem::path& path() const { return folder_.path(); }
  std::shared_ptr<const Model> load(const ModelOptions& options = {}) const {
    return Model::load(path(), options);
  }

  static Tokens prompt(std::size_t length) {
    Tokens tokens(length);
    for (std::size_t i = 0; i < length; ++i)
      tokens[i] = static_cast<std::int32_t>((i * i + 7) % kVocab);
    return tokens;
  }

 private:
  void add(const std::string& name, const Shape& shape) {
    const Tensor weight =
        random_floats(shape, static_cast<unsigned>(header_.size()), shape.rank() == 1 ? 1 : 0.2F);
    header_[name + ".weight"] = {{"dtype", "F32"},
                                 {"shape", std::vector(shape.begin(), shape.end())},
                                 {"data_offsets", {data_.size(), data_.size() + weight.bytes()}}};
    data_.append(reinterpret_cast<const char*>(weight.raw()), weight.bytes());
  }

  TemporaryFolder folder_;
  nlohmann::json header_;
  std::string data_;
};

}  // namespace anybit::llm
