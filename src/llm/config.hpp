#pragma once

#include "core/text.hpp"
#include "io/json.hpp"

namespace anybit::llm {

/// A model's config.json, and the ways in which architectures read it.
class Config : public io::Json {
 public:
  explicit Config(const io::Json& json) : Json(json) {}

  /// A positive size.
  std::int64_t size(std::string_view key, std::optional<std::int64_t> fallback = {}) const {
    return (*this)[key].integer(1, std::int64_t{1} << 24, fallback);
  }
  std::int64_t layer_count(std::string_view key) const { return (*this)[key].integer(1, 4096); }
  void refuse_if_set(std::string_view key) const { (*this)[key].refuse_if_set(); }
};

}  // namespace anybit::llm
