#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "io/gguf/model.hpp"
#include "io/json.hpp"
#include "io/safetensors.hpp"

namespace anybit::io {

/// The name of a tensor or a module of a tower for pictures, or of Whisper's encoder, in one
/// spelling: without `model.`, and with `vision_tower.` for each family's own word. Nothing for any
/// other.
std::optional<std::string> tower_name(std::string_view name);

/// A config and named tensors, in transformers' terms. It is a Hugging Face folder, with
/// config.json and model.safetensors or shards with their index; or else a GGUF file.
class Checkpoint {
 public:
  /// With `config_only` it has no tensors, and a folder need not have their files.
  enum class Parts : bool { all, config_only };

  /// Checks every header, and reads no weights. Throws FileError, FormatError or Unsupported.
  explicit Checkpoint(std::filesystem::path path, Parts parts = Parts::all);

  /// Makes one that is `config_only` whole. It throws as the constructor does.
  void open_tensors();

  /// Where its MTP layers are, if it has any. A GGUF file's are no tensors of its model.
  Checkpoint with_mtp_layers() const;

  /// Its tower's tensors under `tower_name`, if it has any. A GGUF file's are in `mmproj`.
  std::optional<Checkpoint> tower(const std::filesystem::path& mmproj) const;

  const std::filesystem::path& path() const { return path_; }
  /// Null for a folder.
  const GgufModel* gguf() const { return gguf_.get(); }
  const Json& config() const { return config_; }
  /// What messages call it.
  const char* config_name() const { return gguf_ ? "its metadata" : "config.json"; }
  /// Each is absent if the folder has none.
  const Json& generation_config() const { return generation_config_; }
  const Json& quantization() const { return quantization_; }
  /// The configs of sentence-transformers' modules `Dense`. The names of a module's tensors begin
  /// with that of its folder.
  const std::vector<Json>& dense_modules() const { return dense_modules_; }
  static std::string dense_folder(std::size_t index) {
    return std::to_string(2 + index) + "_Dense";
  }

  Parts parts() const { return parts_; }
  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return places_.contains(name); }
  /// What its file calls it. This and the rest throw FormatError if there is no such tensor.
  const std::string& name_in_file(const std::string& name) const { return place_of(name).name; }
  const TensorFile::Entry& entry(const std::string& name) const;
  /// A mapped view; and the same as flat u8, whatever its dtype.
  Tensor tensor(const std::string& name) const;
  Tensor bytes(const std::string& name) const;
  /// `tensor`, for later. It keeps the file open.
  std::function<Tensor()> lazily(const std::string& name) const {
    return [place = place_of(name)] { return place.file->tensor(place.name); };
  }
  /// `bytes`, for later. Unlike a tensor, those are never copied for their alignment.
  std::function<Tensor()> bytes_lazily(const std::string& name) const {
    return [place = place_of(name)] { return place.file->bytes(place.name); };
  }
  /// For floating-point weights whose shape follows from the config.
  Tensor weights(const std::string& name, const Shape& shape) const;
  /// Each checks as that does, and reads nothing.
  TensorType weights_type(const std::string& name, const Shape& shape) const;
  void expect_shape(const std::string& name, const Shape& shape) const;
  /// Of the contents of the files with weights; of a multimodal model, only of its text model's
  /// tensors.
  Digest digest() const;
  std::vector<std::weak_ptr<const MappedFile>> files() const;

 private:
  struct Place {
    std::shared_ptr<const TensorFile> file;
    std::string name;
  };

  const Place& place_of(const std::string& name) const;
  void read_configs();
  /// The first GPTQ and AWQ models say how they are quantized in a file of its own.
  std::optional<std::filesystem::path> settings_file() const;
  std::filesystem::path weights_file() const;
  void open_shards(const Json& index);
  [[noreturn]] void explain_missing_weights() const;

  std::filesystem::path path_;
  Parts parts_ = Parts::config_only;
  bool is_tower_ = false;
  std::shared_ptr<const GgufModel> gguf_;
  Json config_;
  Json generation_config_;
  Json quantization_;
  std::vector<Json> dense_modules_;
  std::map<std::string, Place> places_;
};

}  // namespace anybit::io
