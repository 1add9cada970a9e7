#include "io/gguf/architectures.hpp"

#include <algorithm>

#include "io/gguf/families/names.hpp"
#include "io/gguf/families/settings.hpp"
#include "io/gguf/row_orders.hpp"

namespace anybit::io {
namespace {

/// `anybit quantize` writes these too.
constexpr auto kWritten = std::to_array<GgufArchitecture>({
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

constexpr auto kOnlyRead = std::to_array<GgufArchitecture>({
    {"qwen3vl", "qwen3"},
    {"qwen3vlmoe", "qwen3_moe", {}, configure_qwen3_moe},
    {"mistral3", "ministral3", {}, configure_mistral3, undo_interleaving},
    {"gemma2", "gemma2", kGemmaNames, configure_gemma2},
    {"gemma-embedding", "gemma3_text", kGemmaNames, configure_embedding_gemma},
    {"muse-glimmer", "muse_glimmer_text", kGemmaNames, configure_muse_glimmer, undo_interleaving},
    {"qwen3next", "qwen3_next", kQwen35Names, configure_qwen35_moe, nullptr, 2},
    {"qwen4exp", "qwen4_exp_text", kQwen35Names, configure_qwen4, undo_order_of_value_heads, 2},
    {"lfm2", "lfm2", kLfm2Names, configure_lfm2},
    {"lfm2moe", "lfm2_moe", kLfm2Names, configure_lfm2_moe},
    {"lfm3", "lfm3", kLfm3Names, configure_lfm3},
    {"nemotron_h", "nemotron_h", kNemotronNames, configure_nemotron_h, undo_interleaving},
    {"nemotron_h_moe", "nemotron_h", kNemotronNames, configure_nemotron_h, undo_interleaving},
    {"granite", "granitemoehybrid", kGraniteNames, configure_granite, undo_interleaving},
    {"granitehybrid", "granitemoehybrid", kGraniteNames, configure_granite, undo_interleaving},
    {"deepseek2", "deepseek_v3", kDeepSeekNames, configure_deepseek},
    {"glm4moe", "glm4_moe", kDeepSeekNames, configure_glm4_moe},
    {"modern-bert", "modernbert", kModernBertNames, configure_modern_bert, nullptr, 0},
    {"nomic-bert", "nomic_bert", kNomicNames, configure_nomic_bert, nullptr, 0},
    {"gemma4-assistant", "gemma4_assistant", kGemmaNames, configure_gemma4_assistant},
    {"eagle3", "llama", kEagle3Names, configure_eagle3, undo_interleaving},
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
  for (const GgufArchitecture& architecture : kWritten) {
    if (architecture.model_type == (model_type == "mistral" ? "llama" : model_type) ||
        architecture.model_type == model_type + "_text")
      return &architecture;
  }
  return nullptr;
}

const GgufArchitecture& find_gguf_architecture(const GgufFile& file) {
  const std::string name = file.metadata()["general.architecture"].string();
  std::vector<std::string_view> supported;
  for (const auto table : {std::span<const GgufArchitecture>(kWritten), {kOnlyRead}}) {
    for (const GgufArchitecture& architecture : table) {
      if (architecture.name == name) return architecture;
      supported.push_back(architecture.name);
    }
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
