// What each architecture's tensors and settings are called in GGUF, and in transformers.
#pragma once

#include "io/gguf/config.hpp"

namespace anybit::io {

/// A part of a tensor's name. Those of a layer follow `blk.N.`, and the layers' name. Of
/// several for one of ours, the first is written.
struct Renamed {
  std::string_view gguf, ours;
};

struct GgufArchitecture {
  /// `general.architecture`
  std::string_view name;
  std::string_view model_type;
  /// Its names that are not Llama's.
  std::span<const Renamed> names = {};
  /// Adds its own settings to those that all have, and gives tensors their shapes and values.
  void (*configure)(GgufConfig& config) = nullptr;
  /// Says which rows and columns the converter has moved, in a model with this config of
  /// transformers' or in its adapter.
  void (*reorder)(const Json& config, GgufPlaces& tensors) = nullptr;
  /// For each element of its queries, so many rows of a fused matrix are theirs. It is 0 if
  /// transformers has that matrix fused too.
  std::int64_t rows_for_each_query = 1;

  /// What transformers calls a tensor, and the reverse.
  std::string renamed(std::string_view tensor) const;
  std::string name_in_gguf(std::string_view tensor) const;
};

/// For a `model_type` of transformers, also that of a multimodal model. Null if files of it are not
/// written.
const GgufArchitecture* gguf_architecture_for(const std::string& model_type);

/// Throws Unsupported.
const GgufArchitecture& find_gguf_architecture(const GgufFile& file);

/// A config.json. Tensors that become settings are taken out of `tensors`.
std::string write_config(const GgufArchitecture& architecture, const GgufFile& file,
                         GgufPlaces& tensors);

}  // namespace anybit::io
