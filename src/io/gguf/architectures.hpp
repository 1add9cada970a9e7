// What each architecture's tensors and settings are called in GGUF, and in transformers.
#pragma once

#include <optional>

#include "io/gguf/config.hpp"

namespace anybit::io {

/// A part of a tensor's name. Those of a layer follow `blk.N.`, and the layers' name.
struct Renamed {
  std::string_view gguf, ours;
};

struct GgufArchitecture {
  /// `general.architecture`
  std::string_view name;
  std::string_view model_type;
  /// Its names that are not Llama's.
  std::span<const Renamed> names = {};
  /// Adds its own settings to those that all have, and says what has been done to its tensors.
  void (*configure)(GgufConfig& config) = nullptr;

  std::optional<std::string_view> our_name(std::string_view gguf) const;
};

/// llama.cpp rotates neighbours in a head, where transformers rotates its two halves. So Llama's Q
/// and K are stored with the halves of each head interleaved. This gives where a row of ours is.
inline std::int64_t interleaved_row(std::int64_t row, std::int64_t head_size) {
  const std::int64_t within = row % head_size;
  return row - within + within % (head_size / 2) * 2 + within / (head_size / 2);
}

/// Of a tensor of Llama's, or of a model that has the same names.
std::string llama_name_in_gguf(std::string name);

/// Throws Unsupported.
const GgufArchitecture& find_gguf_architecture(const std::string& name, const std::string& source);

/// A config.json. Tensors that become settings are taken out of `tensors`.
std::string write_config(const GgufArchitecture& architecture, const GgufFile& file,
                         GgufConfig::Tensors& tensors);

}  // namespace anybit::io
