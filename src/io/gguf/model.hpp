// A model in GGUF, told in transformers' terms: its config, its tensors' names, and their rows'
// order.
#pragma once

#include "io/gguf/place.hpp"

namespace anybit::io {

class GgufModel {
 public:
  /// `path` is the file, or any one of its parts.
  explicit GgufModel(const std::filesystem::path& path);

  /// The tower in an `mmproj` file, for this text model. Its config is that of the whole
  /// multimodal model, and its tensors go by `tower_name`. It is in towers.cpp.
  GgufModel(const std::filesystem::path& path, const GgufModel& text);

  /// The same with only the tensors of its MTP layers, which it lacks itself.
  GgufModel mtp_layers() const;

  /// By transformers' names.
  const GgufPlaces& tensors() const { return tensors_; }
  const Json& config() const { return config_; }

 private:
  std::shared_ptr<const GgufFile> first_;
  GgufPlaces tensors_, mtp_tensors_;
  Json config_;
};

}  // namespace anybit::io
