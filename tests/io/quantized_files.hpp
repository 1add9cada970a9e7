// Small quantized models, as seeds for the fuzzers and for tests that need no oracle. The Python
// tests hold the formats against the libraries that write them.
#pragma once

#include "io/gguf/blocks.hpp"
#include "llm/tiny_model.hpp"

namespace anybit::llm {

/// Any two of these bytes are a small f16, and any one a moderate power of two or FP8.
inline std::string harmless_bytes(std::int64_t count, bool powers = false) {
  std::string bytes;
  for (std::int64_t i = 0; i < count; ++i)
    bytes += static_cast<char>((powers ? 0x78 : 0x18) + (i * i + i / 7) % 7);
  return bytes;
}

struct GgufBytes {
  std::string header;
  std::string data;

  template <class... T>
  void put(const T&... values) {
    (header.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  }
  void text(const std::string& value) {
    put(std::uint64_t{value.size()});
    header += value;
  }
};

/// The header of an adapter of rank 32 for a TinyModel's first q_proj, in F16 or Q8_0.
inline std::string tiny_gguf_adapter(std::uint32_t type) {
  GgufBytes file{"GGUF", ""};
  file.put(3, std::uint64_t{2}, std::uint64_t{3});
  file.text("general.architecture"), file.put(8), file.text("llama");
  file.text("general.type"), file.put(8), file.text("adapter");
  file.text("adapter.lora.alpha"), file.put(6, 4.0F);
  file.text("blk.0.attn_q.weight.lora_a");
  file.put(2, std::int64_t{64}, std::int64_t{32}, type, std::uint64_t{0});
  file.text("blk.0.attn_q.weight.lora_b");
  file.put(2, std::int64_t{32}, std::int64_t{64}, type, std::uint64_t{type == 1 ? 4096U : 2176U});
  file.header.resize((file.header.size() + 31) / 32 * 32);
  return file.header;
}

/// A Llama of one layer whose matrices are all of one type.
inline GgufBytes tiny_gguf(const io::GgufType& type) {
  GgufBytes file{"GGUF", ""};
  const auto put = [&](const auto&... values) { file.put(values...); };
  const auto text = [&](const std::string& value) { file.text(value); };
  const std::map<std::string, std::uint32_t> sizes{
      {"block_count", 1},           {"context_length", 64},      {"embedding_length", 256},
      {"feed_forward_length", 256}, {"attention.head_count", 2}, {"attention.head_count_kv", 1},
      {"attention.key_length", 128}};
  const std::map<std::string, std::int64_t> rows{
      {"token_embd", 9},          {"output_norm", 0},     {"blk.0.attn_norm", 0},
      {"blk.0.attn_q", 256},      {"blk.0.attn_k", 128},  {"blk.0.attn_v", 128},
      {"blk.0.attn_output", 256}, {"blk.0.ffn_norm", 0},  {"blk.0.ffn_gate", 256},
      {"blk.0.ffn_up", 256},      {"blk.0.ffn_down", 256}};
  put(3, std::uint64_t{rows.size()}, std::uint64_t{sizes.size() + 3});
  text("general.architecture"), put(8), text("llama");
  text("tokenizer.ggml.tokens"), put(9, 8, std::uint64_t{2}), text("a"), text("\xFF");
  text("llama.attention.layer_norm_rms_epsilon"), put(6, 1e-5F);
  for (const auto& [key, value] : sizes) text("llama." + key), put(4, value);
  for (const auto& [name, count] : rows) {
    text(name + ".weight");
    count == 0 ? put(1, std::int64_t{256}, 1) : put(2, std::int64_t{256}, count, type.id);
    put(std::uint64_t{file.data.size()});
    file.data += harmless_bytes(count == 0 ? 512 : count * 256 / type.weights * type.bytes,
                                count != 0 && type.name == "MXFP4");
    file.data.resize((file.data.size() + 31) / 32 * 32);
  }
  file.header.resize((file.header.size() + 31) / 32 * 32);
  return file;
}

/// For each method: its `quantization_config`, and the dtype and shape of each tensor of a layer of
/// 64 × 64. These make an input of `write_quantized_layer`.
inline const std::vector<std::string> kQuantizedLayers{
    R"({"config": {"quant_method": "gptq", "group_size": 24},
        "tensors": {"qweight": ["I32", [8, 64]], "qzeros": ["I32", [3, 8]],
        "scales": ["F16", [3, 64]]}})",
    R"({"config": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
        "tensors": {"qweight": ["I32", [16, 64]], "qzeros": ["I32", [2, 16]],
        "scales": ["F16", [2, 64]], "g_idx": ["I32", [64]]}})",
    R"({"config": {"quant_method": "awq", "version": "gemm", "bits": 4},
        "tensors": {"qweight": ["I32", [64, 8]], "qzeros": ["I32", [2, 8]],
        "scales": ["F16", [2, 64]]}})",
    R"({"config": {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"symmetric": false}}}},
        "tensors": {"weight_packed": ["I32", [64, 6]],
        "weight_scale": ["BF16", [64, 2]], "weight_zero_point": ["I32", [6, 2]]}})",
    R"({"config": {"quant_method": "compressed-tensors"},
        "tensors": {"weight": ["I8", [64, 64]], "weight_scale": ["F32", [1]],
        "weight_zero_point": ["I8", [1]]}})",
    R"({"config": {"quant_method": "fp8", "weight_block_size": [48, 48]},
        "tensors": {"weight": ["F8_E4M3", [64, 64]],
        "weight_scale_inv": ["F16", [2, 2]]}})",
    R"({"config": {"bits": 5, "group_size": 32}, "tensors": {"weight": ["U32", [64, 10]],
        "scales": ["F16", [64, 2]], "biases": ["F16", [64, 2]]}})",
    R"({"config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "tensors": {"weight": ["U8", [64, 32]], "weight_scale": ["F8_E4M3", [64, 4]],
        "weight_scale_2": ["F32", []]}})",
    R"({"config": {"quant_method": "auto-round", "packing_format": "auto_round"},
        "tensors": {"qweight": ["I32", [6, 64]], "qzeros": ["I32", [2, 6]],
        "scales": ["F16", [2, 64]]}})",
    R"({"config": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        "tensors": {"weight": ["U32", [64, 8]], "scales": ["U8", [64, 2]]}})"};

/// A TinyModel in which that is the first layer's q_proj. Throws nlohmann's errors for another kind
/// of description.
inline void write_quantized_layer(const TemporaryFolder& folder, const nlohmann::json& description,
                                  const std::function<void(NamedTensors&)>& edit = {}) {
  const std::string module = "model.layers.0.self_attn.q_proj.";
  const TinyModel tiny(
      [&](nlohmann::json& config, NamedTensors& weights) {
        config["quantization_config"] = description.at("config");
        weights.erase(module + "weight");
        if (edit) edit(weights);
        nlohmann::json entries = weights.entries();
        std::string data = weights.data();
        for (const auto& [name, type] : description.at("tensors").items()) {
          const std::string dtype = type.at(0);
          std::int64_t bytes = dtype.ends_with("32") ? 4 : dtype.ends_with("16") ? 2 : 1;
          for (const double side : type.at(1))
            bytes = std::llround(std::clamp(static_cast<double>(bytes) * side, 0.0, 65536.0));
          std::string content = harmless_bytes(bytes, dtype == "U8");
          for (std::size_t i = 0; name == "g_idx" && i < content.size(); ++i)
            content[i] = i % 12 == 0 ? 1 : 0;
          entries[module + name] = {{"dtype", dtype},
                                    {"shape", type.at(1)},
                                    {"data_offsets", {data.size(), data.size() + content.size()}}};
          data += content;
        }
        folder.write("config.json", config.dump());
        folder.write("model.safetensors", safetensors_bytes(entries.dump(), data));
      },
      {.layers = 1});
}

}  // namespace anybit::llm
