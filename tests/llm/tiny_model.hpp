#pragma once

#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "io/safetensors_bytes.hpp"
#include "report/llama_shape.hpp"
#include "testing.hpp"

namespace anybit::llm {

/// The float32 tensors of a safetensors file.
struct NamedTensors : std::map<std::string, Tensor> {
  /// Seeded by how many came before.
  Tensor add(const std::string& name, const Shape& shape) {
    const auto seed = static_cast<unsigned>(size());
    return (*this)[name] = random_floats(shape, seed, shape.rank() == 1 ? 1 : 0.2F);
  }

  /// Replaces `parts` by one tensor that has their elements end to end.
  void join(const std::string& name, const std::vector<std::string>& parts, const Shape& shape) {
    std::vector<float> all;
    for (const std::string& part : parts) {
      std::ranges::copy(at(part).span<float>(), std::back_inserter(all));
      erase(part);
    }
    (*this)[name] = floats(all, shape);
  }

  nlohmann::json entries() const {
    nlohmann::json result;
    std::size_t offset = 0;
    for (const auto& [name, tensor] : *this) {
      result[name] = {{"dtype", "F32"},
                      {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                      {"data_offsets", {offset, offset + tensor.bytes()}}};
      offset += tensor.bytes();
    }
    return result;
  }

  std::string data() const {
    std::string bytes;
    for (const auto& [name, tensor] : *this)
      bytes.append(reinterpret_cast<const char*>(tensor.raw()), tensor.bytes());
    return bytes;
  }

  std::string file() const {
    std::string header = entries().dump();
    header.resize(header.size() / 8 * 8 + 8, ' ');
    return safetensors_bytes(header, data());
  }
};

struct ModelSizes {
  std::int64_t layers = 2;
  std::int64_t width = 64;
  std::int64_t inner = 192;
};

/// A Llama checkpoint with seeded weights.
class TinyModel {
 public:
  static constexpr std::int64_t kVocab = 101;
  static constexpr std::int64_t kContext = 700;

  /// `edit` may change the config and the weights before they are written.
  explicit TinyModel(const std::function<void(nlohmann::json&, NamedTensors&)>& edit = {},
                     const ModelSizes& sizes = {}) {
    const report::ModelShape shape{"tiny", sizes.layers, sizes.width, sizes.inner, 4,
                                   2,      kVocab,       kContext};
    nlohmann::json config = report::config_of(shape);
    config["eos_token_id"] = 2;
    NamedTensors weights;
    for (const report::Weight& weight : report::weights_of(shape))
      weights.add(weight.name, weight.shape);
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

/// An edit that makes it a GPT-2 of one layer.
inline void as_gpt2(nlohmann::json& config, NamedTensors& weights) {
  config = nlohmann::json::parse(R"({"model_type": "gpt2", "vocab_size": 101, "n_embd": 64,
      "n_layer": 1, "n_head": 4, "n_positions": 700})");
  weights.clear();
  weights.add("wte.weight", {TinyModel::kVocab, 64});
  weights.add("wpe.weight", {TinyModel::kContext, 64});
  const std::map<std::string, Shape> layers{
      {"h.0.ln_1", {64}}, {"h.0.attn.c_attn", {64, 192}}, {"h.0.attn.c_proj", {64, 64}},
      {"h.0.ln_2", {64}}, {"h.0.mlp.c_fc", {64, 256}},    {"h.0.mlp.c_proj", {256, 64}},
      {"ln_f", {64}}};
  for (const auto& [name, shape] : layers) {
    weights.add(name + ".weight", shape);
    weights.add(name + ".bias", {shape.columns()});
  }
}

/// An edit that makes it a Qwen 3.5, whose first layer is recurrent.
inline void as_hybrid(nlohmann::json& config, NamedTensors& weights) {
  config.update(nlohmann::json::parse(R"({"model_type": "qwen3_5_text", "head_dim": 16,
      "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
      "linear_key_head_dim": 8, "linear_value_head_dim": 12})"));
  std::erase_if(weights, [](const auto& named) {
    return named.first.starts_with("model.layers.0.self_attn");
  });
  const std::map<std::string, Shape> recurrent{{"in_proj_qkv.weight", {40, 64}},
                                               {"in_proj_z.weight", {24, 64}},
                                               {"in_proj_a.weight", {2, 64}},
                                               {"in_proj_b.weight", {2, 64}},
                                               {"conv1d.weight", {40, 1, 4}},
                                               {"A_log", {2}},
                                               {"dt_bias", {2}},
                                               {"norm.weight", {12}},
                                               {"out_proj.weight", {64, 24}}};
  for (const auto& [name, shape] : recurrent)
    weights.add("model.layers.0.linear_attn." + name, shape);
  weights.add("model.layers.1.self_attn.q_proj.weight", {128, 64});
  weights.add("model.layers.1.self_attn.q_norm.weight", {16});
  weights.add("model.layers.1.self_attn.k_norm.weight", {16});
}

/// An edit that makes it a SmolLM3, whose first layer sees 40 positions.
inline void as_windowed(nlohmann::json& config, NamedTensors& /*weights*/) {
  config.update(nlohmann::json::parse(R"({"model_type": "smollm3", "use_sliding_window": true,
      "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]})"));
}

/// An edit that makes it a Mistral, whose layers all see 40 positions.
inline void as_mistral(nlohmann::json& config, NamedTensors& /*weights*/) {
  config.update(nlohmann::json::parse(R"({"model_type": "mistral", "sliding_window": 40})"));
}

/// An edit that makes it a gpt-oss: attention with sinks and a window, and four experts.
inline void as_mixture(nlohmann::json& config, NamedTensors& weights) {
  config.update(nlohmann::json::parse(R"({"model_type": "gpt_oss", "head_dim": 16,
      "attention_bias": false, "sliding_window": 40, "num_local_experts": 4,
      "num_experts_per_tok": 2, "intermediate_size": 64})"));
  std::erase_if(weights, [](const auto& named) { return named.first.find(".mlp.") != SIZE_MAX; });
  const std::map<std::string, Shape> own{{"self_attn.sinks", {4}},
                                         {"mlp.router.weight", {4, 64}},
                                         {"mlp.router.bias", {4}},
                                         {"mlp.experts.gate_up_proj", {4, 64, 128}},
                                         {"mlp.experts.gate_up_proj_bias", {4, 128}},
                                         {"mlp.experts.down_proj", {4, 64, 64}},
                                         {"mlp.experts.down_proj_bias", {4, 64}}};
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    for (const auto& [name, shape] : own) weights.add(layer + name, shape);
  }
}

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
