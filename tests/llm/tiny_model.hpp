#pragma once

#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "io/safetensors_bytes.hpp"
#include "testing.hpp"

namespace anybit::llm {

/// The float32 tensors of a safetensors file.
struct NamedTensors : std::map<std::string, Tensor> {
  /// Seeded by how many came before.
  Tensor add(const std::string& name, const Shape& shape) {
    const auto seed = static_cast<unsigned>(size());
    return (*this)[name] = random_floats(shape, seed, shape.rank() == 1 ? 1 : 0.2F);
  }

  std::string file() const {
    nlohmann::json entries;
    std::string data;
    for (const auto& [name, tensor] : *this) {
      entries[name] = {{"dtype", "F32"},
                       {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                       {"data_offsets", {data.size(), data.size() + tensor.bytes()}}};
      data.append(reinterpret_cast<const char*>(tensor.raw()), tensor.bytes());
    }
    std::string header = entries.dump();
    header.resize(header.size() / 8 * 8 + 8, ' ');
    return safetensors_bytes(header, data);
  }
};

/// A two-layer Llama checkpoint with seeded weights.
class TinyModel {
 public:
  static constexpr std::int64_t kVocab = 101;
  static constexpr std::int64_t kContext = 700;

  /// `edit` may change the config and the weights before they are written.
  explicit TinyModel(const std::function<void(nlohmann::json&, NamedTensors&)>& edit = {}) {
    auto config = nlohmann::json::parse(R"({"model_type": "llama", "hidden_size": 64,
        "vocab_size": 101, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "intermediate_size": 192, "max_position_embeddings": 700,
        "tie_word_embeddings": true, "eos_token_id": 2})");
    NamedTensors weights;
    const auto add = [&](const std::string& name, const Shape& shape) {
      weights.add(name + ".weight", shape);
    };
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
    if (edit) edit(config, weights);
    folder_.write("config.json", config.dump());
    folder_.write("generation_config.json", R"({"eos_token_id": [2, 5]})");
    folder_.write("model.safetensors", weights.file());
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
  TemporaryFolder folder_;
};

/// The logits after 20 tokens, at exact precision.
inline std::vector<float> exact_logits(const std::filesystem::path& folder,
                                       Quantization quantization = Quantization::none,
                                       const std::filesystem::path& adapter = {}) {
  ModelOptions options;
  options.quantization = quantization;
  options.precision = Precision::exact;
  options.adapter = adapter;
  return values_of(Session(Model::load(folder, options)).feed(TinyModel::prompt(20)));
}

}  // namespace anybit::llm
