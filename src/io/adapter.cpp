#include "io/adapter.hpp"

#include <cmath>
#include <regex>

#include "core/text.hpp"

namespace anybit::io {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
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

Adapter::Adapter(const fs::path& path, const Json& model_config)
    : path_(path),
      is_gguf_(is_file(path)),
      stored_(is_gguf_ ? read_gguf_adapter(path, model_config) : read_peft_adapter(path)),
      config_(stored_.config) {
  if (stored_.tensors.empty())
    throw FormatError(concat(path.string(), ": the adapter has no tensors"));
}

const AdapterTensors::Stored* Adapter::find(const std::string& name) const {
  const auto found = stored_.tensors.find(text_model_name(name));
  return found != stored_.tensors.end() ? &found->second : nullptr;
}

Json Adapter::setting_for(const std::string& module, const char* patterns,
                          const char* fallback) const {
  if (!config_[patterns]) return config_[fallback];
  std::vector<std::pair<std::string, Json>> matching = config_[patterns].members();
  std::erase_if(matching,
                [&](const auto& entry) { return !matches(entry.first, module, entry.second); });
  if (matching.size() < 2) return matching.empty() ? config_[fallback] : matching[0].second;
  for (const std::string& key : keys_in_file_order(path_ / "adapter_config.json", patterns)) {
    for (const auto& [pattern, value] : matching) {
      if (pattern == key) return value;
    }
  }
  return matching[0].second;
}

Adapter::Size Adapter::rank_and_scale(const AdapterTensors::Stored& first,
                                      const std::string& parameter) {
  Size size{};
  if (is_gguf_) {
    size.rank = first.shape[first.shape.rank() - 2];
    const auto rank = static_cast<double>(size.rank);
    size.scale = config_["lora_alpha"].number(rank) / rank;
  } else {
    // Patterns were matched with the name that the module had in training.
    const std::string& key = first.name_in_file;
    const std::size_t start = std::string_view("base_model.model.").size();
    const std::size_t end = std::min(key.find(".base_layer."), key.rfind(".lora_"));
    const std::string module = key.substr(start, end - start) + parameter;
    size.rank = setting_for(module, "rank_pattern", "r").integer(1, 1 << 20, 8);
    const auto rank = static_cast<double>(size.rank);
    size.scale = setting_for(module, "alpha_pattern", "lora_alpha").number(8) /
                 (config_["use_rslora"].boolean(false) ? std::sqrt(rank) : rank);
  }
  settings_ += concat(std::hexfloat, size.scale, " ");
  return size;
}

std::optional<Tensor> Adapter::take(const std::string& name, const Shape& shape) {
  const AdapterTensors::Stored* stored = find(name);
  if (stored == nullptr) return std::nullopt;
  const auto reject = [&](const auto& found) {
    throw FormatError(concat(path_.string(), ": tensor ", stored->name_in_file, " is ", found,
                             ", but must be floats of shape ", shape, " for this model",
                             is_gguf_ ? "" : " and adapter_config.json",
                             "; is the adapter for another model?"));
  };
  if (stored->shape != shape) reject(concat("of shape ", stored->shape));
  Tensor tensor = stored->read();
  if (!is_floating(tensor.dtype())) reject(tensor.type());
  used_.insert(text_model_name(name));
  return tensor;
}

Tensor Adapter::require(const std::string& name, const Shape& shape) {
  if (std::optional<Tensor> found = take(name, shape)) return *found;
  throw FormatError(concat(path_.string(), ": tensor ", name, " is missing"));
}

std::optional<Lora> Adapter::lora(const std::string& module, const Shape& shape) {
  for (const auto& [first, second] : {std::pair{".lora_A.weight", ".lora_B.weight"},
                                      {".lora_embedding_A", ".lora_embedding_B"}}) {
    const AdapterTensors::Stored* stored = find(module + first);
    if (stored == nullptr) continue;
    const auto [rank, scale] = rank_and_scale(*stored);
    return Lora{
        require(module + first, {rank, shape[1]}), require(module + second, {shape[0], rank}),
        take(module + ".lora_B.bias", {shape[0]}).value_or(Tensor()), scale,
        config_["use_dora"].boolean(false) ? require(module + ".lora_magnitude_vector", {shape[0]})
                                           : Tensor()};
  }
  return std::nullopt;
}

std::optional<TrainedRows> Adapter::trained_rows(const std::string& module, const Shape& shape) {
  const std::string name = module + ".token_adapter.trainable_tokens_delta";
  if (find(name) == nullptr) return std::nullopt;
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
    const AdapterTensors::Stored* found = find(key);
    if (found != nullptr && found->shape.rank() == 2 && found->shape[0] > 0) return found->shape[0];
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

void Adapter::check_all_used(std::string_view explanation, bool of_tower) const {
  for (const auto& [name, stored] : stored_.tensors) {
    if (stored_.of_tower.contains(name) != of_tower || used_.contains(name) || is_spare_copy(name))
      continue;
    throw Unsupported(concat(path_.string(), ": the model has no place for tensor ",
                             stored.name_in_file, "; ", explanation));
  }
}

}  // namespace anybit::io
