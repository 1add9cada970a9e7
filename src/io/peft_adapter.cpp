// An adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors.
#include <algorithm>

#include "core/text.hpp"
#include "io/adapter_tensors.hpp"
#include "io/checkpoint.hpp"
#include "io/safetensors_writer.hpp"

namespace anybit::io {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRoot = "base_model.model.";

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> names) {
  return std::any_of(names.begin(), names.end(),
                     [&](auto name) { return equal_ignoring_case(text, name); });
}

void check_settings(const Json& config) {
  const auto refuse = [](const Json& setting, const char* reason) {
    throw Unsupported(concat(setting.describe(), ", ", reason));
  };
  if (!is_one_of(config["peft_type"].string(), {"LORA"}))
    refuse(config["peft_type"], "but only LORA is supported");
  if (!is_one_of(config["task_type"].string("CAUSAL_LM"), {"CAUSAL_LM"}))
    refuse(config["task_type"], "but only CAUSAL_LM is supported");
  if (const Json start = config["init_lora_weights"];
      start.is_string() &&
      !is_one_of(start.string(), {"gaussian", "eva", "orthogonal", "mica", "nora"})) {
    refuse(start,
           "which also changes the base model; have PEFT convert it to a plain LoRA adapter");
  }
  for (const auto& [key, value] : config.members()) {
    const bool implemented = is_one_of(
        key, {"peft_type", "task_type", "init_lora_weights", "r", "lora_alpha", "rank_pattern",
              "alpha_pattern", "use_rslora", "lora_bias", "use_dora", "trainable_token_indices"});
    // The tensors say which modules are changed, and have one layout whatever fan_in_fan_out is.
    const bool evident = is_one_of(
        key, {"target_modules", "target_parameters", "exclude_modules", "modules_to_save", "bias",
              "layers_to_transform", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying"});
    // These act only through init_lora_weights.
    const bool of_an_initialization = is_one_of(
        key, {"astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"});
    const bool without_effect =
        key.starts_with("unsloth_") ||
        is_one_of(key, {"base_model_name_or_path", "revision", "auto_mapping", "peft_version",
                        "inference_mode", "lora_dropout", "runtime_config", "megatron_core",
                        "qalora_group_size"});
    if (!implemented && !evident && !of_an_initialization && !without_effect && value.is_set())
      refuse(value, "which is not supported");
  }
}

fs::path weights_file(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder / "adapter_model.safetensors", ignored) &&
      fs::exists(folder / "adapter_model.bin", ignored)) {
    throw Unsupported(concat(folder.string(),
                             " holds only pickled weights, which can run code when read; load the "
                             "adapter in PEFT and call save_pretrained to get safetensors"));
  }
  return folder / "adapter_model.safetensors";
}

}  // namespace

std::string text_model_name(std::string name) {
  for (const auto& [start, alone] : {std::pair{"model.language_model.", "model."},
                                     {"language_model.model.", "model."},
                                     {"language_model.lm_head.", "lm_head."}}) {
    if (name.starts_with(start)) return name.replace(0, std::string_view(start).size(), alone);
  }
  return name;
}

Json read_adapter_config(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored))
    throw FileError(concat("adapter folder ", folder.string(), " does not exist"));
  Json config = Json::read(folder / "adapter_config.json");
  check_settings(config);
  return config;
}

AdapterTensors read_peft_adapter(const fs::path& folder) {
  AdapterTensors adapter{.config = read_adapter_config(folder)};
  const auto file = std::make_shared<const SafetensorsFile>(weights_file(folder));
  adapter.file = file;
  // Patterns such as `q_proj` also match in a tower for sound, which is never run.
  const auto is_text = [](const auto& named) {
    return named.first.find("language_model.") != std::string::npos;
  };
  const bool is_multimodal = std::ranges::any_of(file->entries(), is_text);
  for (const auto& named : file->entries()) {
    const std::string& key = named.first;
    // A name without the root is not one that a model asks for.
    std::string name =
        key.starts_with(kRoot) ? text_model_name(key.substr(kRoot.size())) : "." + key;
    if (const std::optional<std::string> own = tower_name(name)) {
      adapter.of_tower.insert(name = *own);
    } else if (is_multimodal && !is_text(named) && !name.starts_with("lm_head.")) {
      continue;
    }
    if (!adapter.tensors
             .insert({name, {key, named.second.shape, [file, key] { return file->tensor(key); }}})
             .second)
      throw FormatError(concat(file->source(), ": tensor ", key, " is there under two names"));
  }
  return adapter;
}

void write_peft_tensors(const fs::path& path, const LoraMatrices& matrices) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [module, both] : matrices) {
    tensors[concat(kRoot, module, ".lora_A.weight")] = both[0];
    tensors[concat(kRoot, module, ".lora_B.weight")] = both[1];
  }
  SafetensorsWriter::Types types;
  for (const auto& [name, tensor] : tensors) types[name] = tensor.type();
  SafetensorsWriter file(path, types);
  for (const auto& [name, tensor] : tensors) file.write(name, tensor);
  file.commit();
}

}  // namespace anybit::io
