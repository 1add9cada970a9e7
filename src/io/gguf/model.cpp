#include "io/gguf/model.hpp"

#include <algorithm>
#include <iomanip>

#include "core/elements.hpp"
#include "core/text.hpp"
#include "io/gguf/blocks.hpp"

namespace anybit::io {
namespace {

/// A module's name in GGUF and in transformers. Those of a layer follow `blk.N.` and the layers'
/// name.
struct Renamed {
  std::string_view gguf, ours;
};

constexpr std::array kDecoderNames{Renamed{"token_embd", "model.embed_tokens"},
                                   Renamed{"output_norm", "model.norm"},
                                   Renamed{"output", "lm_head"},
                                   Renamed{"blk", "model.layers"},
                                   Renamed{"attn_norm", "input_layernorm"},
                                   Renamed{"attn_q", "self_attn.q_proj"},
                                   Renamed{"attn_k", "self_attn.k_proj"},
                                   Renamed{"attn_v", "self_attn.v_proj"},
                                   Renamed{"attn_q_norm", "self_attn.q_norm"},
                                   Renamed{"attn_k_norm", "self_attn.k_norm"},
                                   Renamed{"attn_output", "self_attn.o_proj"},
                                   Renamed{"ffn_norm", "post_attention_layernorm"},
                                   Renamed{"ffn_gate", "mlp.gate_proj"},
                                   Renamed{"ffn_up", "mlp.up_proj"},
                                   Renamed{"ffn_down", "mlp.down_proj"}};

constexpr std::array kGpt2Names{Renamed{"token_embd", "transformer.wte"},
                                Renamed{"position_embd", "transformer.wpe"},
                                Renamed{"output_norm", "transformer.ln_f"},
                                Renamed{"output", "lm_head"},
                                Renamed{"blk", "transformer.h"},
                                Renamed{"attn_norm", "ln_1"},
                                Renamed{"attn_qkv", "attn.c_attn"},
                                Renamed{"attn_output", "attn.c_proj"},
                                Renamed{"ffn_norm", "ln_2"},
                                Renamed{"ffn_up", "mlp.c_fc"},
                                Renamed{"ffn_down", "mlp.c_proj"}};

struct GgufArchitecture {
  /// `general.architecture`, which is also the `model_type`. Mistral's files say llama.
  std::string_view name;
  std::span<const Renamed> modules;
};
constexpr std::array kGgufArchitectures{
    GgufArchitecture{"llama", kDecoderNames}, GgufArchitecture{"qwen2", kDecoderNames},
    GgufArchitecture{"qwen3", kDecoderNames}, GgufArchitecture{"gpt2", kGpt2Names}};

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

/// Part by part, between the dots.
std::string renamed(std::string_view name, std::span<const Renamed> modules) {
  std::string result;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    const auto found = std::ranges::find(modules, name.substr(0, dot), &Renamed::gguf);
    result.append(found != modules.end() ? found->ours : name.substr(0, dot)).append(".");
    name.remove_prefix(dot + 1);
  }
  return result.append(name);
}

/// llama.cpp rotates neighbours in a head, where transformers rotates its two halves. So Llama's Q
/// and K are stored with the halves of each head interleaved.
std::int64_t stored_row(std::int64_t row, std::int64_t head_size) {
  if (head_size == 0) return row;
  const std::int64_t within = row % head_size;
  return row - within + within % (head_size / 2) * 2 + within / (head_size / 2);
}

}  // namespace

void check_gguf_architecture(const std::string& architecture, const std::string& source) {
  find_gguf_architecture(architecture, source);
}

GgufModel::GgufModel(const std::filesystem::path& path) {
  const std::vector<std::shared_ptr<const GgufFile>> parts = open_gguf_parts(path);
  first_ = parts.front();
  const Json& metadata = first_->metadata();
  if (const Json kind = metadata["general.type"]; kind.string("model") == "adapter")
    throw Unsupported(concat(kind.describe(), ", but adapters load only as PEFT saves them"));
  const std::string architecture = metadata["general.architecture"].string();
  const std::span<const Renamed> modules =
      find_gguf_architecture(architecture, first_->source()).modules;
  for (const auto& part : parts) {
    for (const auto& entry : part->entries()) {
      if (!tensors_.emplace(renamed(entry.first, modules), Place{part, entry.first}).second)
        throw FormatError(concat(part->source(), ": tensor ", entry.first, " is there twice"));
    }
  }
  config_ = Json::parse(bytes_of(write_config(architecture)), first_->source());
}

std::string GgufModel::write_config(const std::string& architecture) {
  const Json& metadata = first_->metadata();
  const auto key = [&](const char* name) { return metadata[concat(architecture, ".", name)]; };
  const auto size = [&](const char* name, std::optional<std::int64_t> fallback = {}) {
    return key(name).integer(1, 1 << 24, fallback);
  };
  const std::int64_t width = size("embedding_length");
  const std::int64_t heads = size("attention.head_count");
  const std::int64_t head_size = size("attention.key_length", width / heads);
  const std::int64_t inner = size("feed_forward_length");
  for (const auto& [name, usual] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"expert_count", 0},
           {"attention.scale", 0},
           {"rope.scaling.attn_factor", 1},
           {"attention.value_length", head_size},
           {"rope.dimension_count", head_size}}) {
    if (key(name).number(usual) != static_cast<double>(usual))
      throw Unsupported(concat(key(name).describe(), ", but only ", usual, " is supported"));
  }
  if (architecture == "llama") interleaved_head_size_ = head_size;

  const auto table = std::ranges::find(tensors_, "token_embd.weight",
                                       [](const auto& named) { return named.second.name; });
  if (table == tensors_.end())
    throw FormatError(concat(first_->source(), ": tensor token_embd.weight is missing"));
  std::vector<std::int64_t> end_tokens;
  for (const char* token : {"eos", "eot", "eom"}) {
    if (const Json id = metadata[concat("tokenizer.ggml.", token, "_token_id")];
        id && id.number() <= INT32_MAX)
      end_tokens.push_back(id.integer(INT32_MIN, INT32_MAX));
  }
  const Json eps = key(architecture == "gpt2" ? "attention.layer_norm_epsilon"
                                              : "attention.layer_norm_rms_epsilon");
  const std::int64_t window =
      architecture == "llama" ? key("attention.sliding_window").integer(0, 1 << 24, 0) : 0;

  std::string json = "{" + rope_settings(architecture);
  const auto set = [&](const char* name, const auto&... value) {
    json += concat(", \"", name, "\": ", std::boolalpha, std::setprecision(17), value...);
  };
  set("model_type", io::quoted(window != 0 ? "mistral" : architecture));
  if (window != 0) set("sliding_window", window);
  set("is_causal", key("attention.causal").boolean(true));
  set("vocab_size", table->second.file->entries().at(table->second.name).shape.rows());
  set("max_position_embeddings", size("context_length"));
  set("num_hidden_layers", key("block_count").integer(1, 4096));
  set("hidden_size", width);
  set("num_attention_heads", heads);
  set("num_key_value_heads", size("attention.head_count_kv", heads));
  set("head_dim", head_size);
  set(architecture == "gpt2" ? "n_inner" : "intermediate_size", inner);
  set(architecture == "gpt2" ? "layer_norm_epsilon" : "rms_norm_eps", eps.number());
  set("attention_bias", tensors_.contains("model.layers.0.self_attn.o_proj.bias"));
  set("mlp_bias", tensors_.contains("model.layers.0.mlp.up_proj.bias"));
  set("tie_word_embeddings", !tensors_.contains("lm_head.weight"));
  set("eos_token_id", "[", join(end_tokens), "]");
  return json + "}";
}

std::string GgufModel::rope_settings(const std::string& architecture) {
  const auto key = [&](const char* name) {
    return first_->metadata()[concat(architecture, ".rope.", name)];
  };
  const double factor = key("scaling.factor").number(key("scale_linear").number(0));
  std::string type = key("scaling.type").string("linear");
  if (type == "none" || (type == "linear" && factor == 0)) type = "default";
  // Llama 3's scaling is stored as its result.
  std::vector<std::string> divisors;
  if (tensors_.contains("rope_freqs.weight")) {
    const Tensor stored = vector("rope_freqs.weight");
    for (std::int64_t i = 0; i < std::min<std::int64_t>(stored.size(), 4096); ++i)
      divisors.push_back(
          concat(std::setprecision(9), std::isfinite(load(stored, i)) ? load(stored, i) : 0));
    tensors_.erase("rope_freqs.weight");
  }
  return concat(std::setprecision(17), R"("rope_parameters": {"rope_type": )", io::quoted(type),
                R"(, "factor": )", factor, R"(, "rope_theta": )", key("freq_base").number(10000),
                R"(, "rope_freqs": [)", join(divisors), "]}");
}

std::int64_t GgufModel::interleaving(const std::string& name) const {
  const std::string& own = tensors_.at(name).name;
  const bool rotated =
      own.find(".attn_q.") != std::string::npos || own.find(".attn_k.") != std::string::npos;
  return rotated ? interleaved_head_size_ : 0;
}

QuantizedLayer GgufModel::layer(const std::string& name) const {
  const Place& place = tensors_.at(name);
  const TensorFile::Entry& entry = place.file->entries().at(place.name);
  const GgufType& type = *std::ranges::find(gguf_types(), entry.dtype_name, &GgufType::name);
  QuantizedLayer layer{entry.dtype_name, type.format,
                       entry.shape.rank() == 1 ? Shape{entry.shape[0], 1} : entry.shape,
                       type.floats};
  layer.read = [layer, place, &type, head_size = interleaving(name)] {
    if (type.read == nullptr && head_size == 0)
      return MatrixInputs<Tensor>{place.file->tensor(place.name).reshape(layer.shape)};
    const Tensor stored = place.file->bytes(place.name);
    const std::int64_t row_bytes = stored.size() / layer.shape[0];
    return rearrange(layer, [&](std::int64_t row, std::span<const RowOut> rows) {
      for (const RowOut& out : rows) {
        const std::uint8_t* from = bytes_in(stored) + stored_row(row++, head_size) * row_bytes;
        if (type.read != nullptr) {
          type.read(from, from + row_bytes, out);
        } else {
          std::copy_n(from, row_bytes, out.codes);
        }
      }
    });
  };
  return layer;
}

Tensor GgufModel::vector(const std::string& name) const {
  const Place& place = tensors_.at(name);
  const Tensor stored = place.file->tensor(place.name);
  return interleaving(name) == 0 ? stored : layer(name).read().codes.reshape(stored.shape());
}

}  // namespace anybit::io
