#include "io/adapter.hpp"

#include <cmath>
#include <regex>

#include "core/text.hpp"

namespace anybit::io {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRoot = "base_model.model.";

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
        key, {"target_modules", "exclude_modules", "modules_to_save", "bias", "layers_to_transform",
              "layers_pattern", "fan_in_fan_out", "ensure_weight_tying"});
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

/// What PEFT calls a tensor of a module that it has wrapped: for LoRA, and for trained rows.
std::vector<std::string> wrapped_names(const std::string& name) {
  const std::size_t dot = name.rfind('.');
  return {concat(name.substr(0, dot), ".base_layer", name.substr(dot)),
          concat(name.substr(0, dot), ".token_adapter.base_layer", name.substr(dot))};
}

// By default, libstdc++ can backtrack for ever. libc++ gives up by itself.
#ifdef __GLIBCXX__
constexpr auto kRegexSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto kRegexSyntax = std::regex::ECMAScript;
#endif

/// As PEFT matches: the pattern is a regular expression for the name's end, from a dot on.
bool matches(const std::string& pattern, const std::string& module, const Json& source) {
  constexpr std::size_t kLongest = 500;  // The library compiles by recursion.
  if (pattern.find_first_of("\\^$*+?()[]{}|") == std::string::npos) {
    const auto same = [](char wanted, char found) { return wanted == '.' || wanted == found; };
    const std::size_t start = module.size() - std::min(pattern.size(), module.size());
    return pattern.size() <= module.size() && (start == 0 || module[start - 1] == '.') &&
           std::equal(pattern.begin(), pattern.end(), module.data() + start, same);
  }
  try {
    if (pattern.size() > kLongest) throw std::regex_error(std::regex_constants::error_space);
    return std::regex_match(module, std::regex(concat("(.*\\.)?(", pattern, ")"), kRegexSyntax));
  } catch (const std::regex_error&) {
    throw Unsupported(concat(source.describe(), ", but that regular expression is not supported"));
  }
}

}  // namespace

Json read_adapter_config(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored))
    throw FileError(concat("adapter folder ", folder.string(), " does not exist"));
  Json config = Json::read(folder / "adapter_config.json");
  check_settings(config);
  return config;
}

Adapter::Adapter(const fs::path& folder)
    : folder_(folder), config_(read_adapter_config(folder)), file_(weights_file(folder)) {
  if (file_.entries().empty())
    throw FormatError(concat(folder.string(), ": the adapter has no tensors"));
}

Json Adapter::setting_for(const std::string& module, const char* patterns,
                          const char* fallback) const {
  if (!config_[patterns]) return config_[fallback];
  std::vector<std::pair<std::string, Json>> matching = config_[patterns].members();
  std::erase_if(matching,
                [&](const auto& entry) { return !matches(entry.first, module, entry.second); });
  if (matching.size() < 2) return matching.empty() ? config_[fallback] : matching[0].second;
  for (const std::string& key : keys_in_file_order(folder_ / "adapter_config.json", patterns)) {
    for (const auto& [pattern, value] : matching) {
      if (pattern == key) return value;
    }
  }
  return matching[0].second;
}

std::optional<Tensor> Adapter::take(const std::string& name, const Shape& shape) {
  const std::string key = kRoot + name;
  if (!file_.entries().contains(key)) return std::nullopt;
  Tensor tensor = file_.tensor(key);
  if (tensor.shape() != shape || !is_floating(tensor.dtype())) {
    throw FormatError(concat(
        folder_.string(), ": tensor ", key, " is ", tensor.type(), ", but must be floats of shape ",
        shape, " for this model and adapter_config.json; is the adapter for another model?"));
  }
  used_.insert(key);
  return tensor;
}

Tensor Adapter::require(const std::string& name, const Shape& shape) {
  if (std::optional<Tensor> found = take(name, shape)) return *found;
  throw FormatError(concat(folder_.string(), ": tensor ", kRoot, name, " is missing"));
}

std::optional<Lora> Adapter::lora(const std::string& module, const Shape& shape) {
  for (const auto& [first, second] : {std::pair{".lora_A.weight", ".lora_B.weight"},
                                      {".lora_embedding_A", ".lora_embedding_B"}}) {
    if (!file_.entries().contains(concat(kRoot, module, first))) continue;
    const Json stated = setting_for(module, "rank_pattern", "r");
    const std::int64_t rank = stated.integer(1, 1 << 20, 8);
    const Tensor a = require(module + first, {rank, shape[1]});
    const Tensor b = require(module + second, {shape[0], rank});
    const double divisor =
        config_["use_rslora"].boolean(false) ? std::sqrt(rank) : static_cast<double>(rank);
    const double scale = setting_for(module, "alpha_pattern", "lora_alpha").number(8) / divisor;
    settings_ += concat(std::hexfloat, scale, " ");
    return Lora{a, b, take(module + ".lora_B.bias", {shape[0]}).value_or(Tensor()), scale,
                config_["use_dora"].boolean(false)
                    ? require(module + ".lora_magnitude_vector", {shape[0]})
                    : Tensor()};
  }
  return std::nullopt;
}

std::optional<TrainedRows> Adapter::trained_rows(const std::string& module, const Shape& shape) {
  const std::string name = module + ".token_adapter.trainable_tokens_delta";
  if (!file_.entries().contains(kRoot + name)) return std::nullopt;
  // A list, or lists by the end of a module's name. A tied head may follow the embedding's.
  const Json stated = config_["trainable_token_indices"];
  Json list = stated;
  if (stated.is_object()) {
    for (const auto& [ending, tokens] : stated.members()) {
      if (module.ends_with(ending) || list.is_object()) list = tokens;
    }
  }
  TrainedRows result;
  for (const Json& token : list.items()) {
    result.tokens.push_back(token.integer(0, shape[0] - 1));
    settings_ += concat(result.tokens.back(), " ");
  }
  result.rows = require(name, {std::ssize(result.tokens), shape[1]});
  return result;
}

std::optional<Tensor> Adapter::replacement(const std::string& name, const Shape& shape,
                                           Saved where) {
  for (const std::string& wrapped : wrapped_names(name)) {
    if (std::optional<Tensor> found = take(wrapped, shape)) return found;
  }
  return where == Saved::in_place ? std::nullopt : take(name, shape);
}

std::optional<std::int64_t> Adapter::replacement_rows(const std::string& name) const {
  std::vector<std::string> keys = wrapped_names(name);
  keys.push_back(name);
  for (const std::string& key : keys) {
    const auto found = file_.entries().find(kRoot + key);
    if (found != file_.entries().end() && found->second.shape.rank() == 2 &&
        found->second.shape[0] > 0)
      return found->second.shape[0];
  }
  return std::nullopt;
}

bool Adapter::is_spare_copy(const std::string& key) const {
  for (const std::string_view wrapper : {".modules_to_save.", ".original_module."}) {
    const std::size_t place = key.find(wrapper);
    if (place != std::string::npos)
      return used_.contains(concat(key.substr(0, place), ".", key.substr(place + wrapper.size())));
  }
  return false;
}

void Adapter::check_all_used(std::string_view explanation) const {
  for (const auto& entry : file_.entries()) {
    if (used_.contains(entry.first) || is_spare_copy(entry.first)) continue;
    throw Unsupported(concat(folder_.string(), ": the model has no place for tensor ", entry.first,
                             "; ", explanation));
  }
}

}  // namespace anybit::io
