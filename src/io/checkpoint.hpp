#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "io/json.hpp"
#include "io/safetensors.hpp"

namespace anybit::io {

/// A Hugging Face model folder: config.json, and model.safetensors or shards with their index.
class Checkpoint {
 public:
  /// With `config_only` it has no tensors, and their files need not be there.
  enum class Parts : bool { all, config_only };

  /// Checks every header, and reads no weights. Throws FileError, FormatError or Unsupported.
  explicit Checkpoint(std::filesystem::path folder, Parts parts = Parts::all);

  const std::filesystem::path& folder() const { return folder_; }
  const Json& config() const { return config_; }
  /// Absent if the folder has none.
  const Json& generation_config() const { return generation_config_; }

  Parts parts() const { return parts_; }
  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return files_.contains(name); }
  /// A mapped view. Throws FormatError if there is no such tensor.
  Tensor tensor(const std::string& name) const;
  /// The same, for floating-point weights whose shape follows from the config.
  Tensor weights(const std::string& name, const Shape& shape) const;
  /// Checks as that does, and reads nothing.
  TensorType weights_type(const std::string& name, const Shape& shape) const;
  /// Of the contents of the files with weights.
  Digest digest() const;
  std::vector<FileStamp> stamps() const;

 private:
  const SafetensorsFile& file_of(const std::string& name) const;
  std::filesystem::path weights_file() const;
  void open_shards(const Json& index);
  [[noreturn]] void explain_missing_weights() const;

  std::filesystem::path folder_;
  Parts parts_;
  Json config_;
  Json generation_config_;
  /// The file of each tensor.
  std::map<std::string, std::shared_ptr<const SafetensorsFile>> files_;
};

}  // namespace anybit::io
