#pragma once

#include <cmath>
#include <map>

#include "core/text.hpp"
#include "io/json.hpp"

namespace anybit::llm {

/// A model's config.json, and the ways in which architectures read it.
class Config {
 public:
  explicit Config(io::Json json) : json_(std::move(json)) {}

  /// A JSON object of what transformers takes for the keys that a config leaves out. One that is
  /// null there is not left out.
  void set_defaults(const std::string& object) {
    defaults_ = io::Json::parse(std::as_bytes(std::span(object)), "the architecture's defaults");
  }
  /// This config has the setting `key` under the name `own`, if it has that.
  void spell(const std::string& key, const std::string& own) {
    if (json_.has(own)) spellings_[key] = own;
  }
  io::Json operator[](std::string_view key) const {
    if (const auto own = spellings_.find(key); own != spellings_.end()) return json_[own->second];
    return defaults_.has(key) && !json_.has(key) ? defaults_[key] : json_[key];
  }
  bool has(std::string_view key) const { return json_.has(key); }

  /// A positive size.
  std::int64_t size(std::string_view key, std::optional<std::int64_t> fallback = {}) const {
    return (*this)[key].integer(1, kLargestSize, fallback);
  }
  std::int64_t size_or_zero(std::string_view key) const {
    return (*this)[key].integer(0, kLargestSize, 0);
  }
  /// Of a classifier.
  std::int64_t label_count() const {
    const io::Json names = (*this)["id2label"];
    return names ? std::ssize(names.members()) : size("num_labels", 2);
  }
  std::int64_t layer_count(std::string_view key) const { return (*this)[key].integer(1, 4096); }
  void refuse_if_set(std::string_view key) const { (*this)[key].refuse_if_set(); }

 private:
  static constexpr std::int64_t kLargestSize = std::int64_t{1} << 24;

  io::Json json_;
  io::Json defaults_;
  std::map<std::string, std::string, std::less<>> spellings_;
};

/// A setting that must be above zero, in float32 too.
inline float positive(const io::Json& value, std::optional<double> fallback = {}) {
  const auto number = static_cast<float>(value.number(fallback));
  if (number <= 0 || std::isinf(number)) value.reject("positive");
  return number;
}

}  // namespace anybit::llm
