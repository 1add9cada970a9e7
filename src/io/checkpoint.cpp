#include "io/checkpoint.hpp"

#include <utility>

#include "core/text.hpp"

namespace anybit::io {
namespace {

namespace fs = std::filesystem;

/// Also true of a broken link, so that opening it reports the real trouble.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool has_file_with(const fs::path& folder, std::initializer_list<std::string_view> extensions) {
  std::error_code ignored;
  for (fs::directory_iterator entry(folder, ignored), end; entry != end; entry.increment(ignored)) {
    for (const std::string_view extension : extensions) {
      if (equal_ignoring_case(entry->path().extension().string(), extension)) return true;
    }
  }
  return false;
}

}  // namespace

Checkpoint::Checkpoint(fs::path folder, Parts parts) : folder_(std::move(folder)), parts_(parts) {
  std::error_code ignored;
  if (!fs::is_directory(folder_, ignored)) {
    throw FileError(concat("model folder ", folder_.string(),
                           is_listed(folder_) ? " is not a folder" : " does not exist"));
  }
  if (!is_listed(folder_ / "config.json")) weights_file();  // That says what the folder holds.
  config_ = Json::read(folder_ / "config.json");
  if (const fs::path file = folder_ / "generation_config.json"; is_listed(file)) {
    generation_config_ = Json::read(file);
  }
  if (parts == Parts::config_only) return;
  const fs::path weights = weights_file();
  if (weights.extension() == ".json") {
    open_shards(Json::read(weights));
    return;
  }
  const auto file = std::make_shared<const SafetensorsFile>(weights);
  for (const auto& entry : file->entries()) files_.emplace(entry.first, file);
}

fs::path Checkpoint::weights_file() const {
  if (const Json named = config_["transformers_weights"]) {
    const std::string name = named.string();
    const fs::path path = fs::path(name).lexically_normal();
    if (!(name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json")) ||
        path.is_absolute() || *path.begin() == "..") {
      named.reject("a safetensors file or index within the folder");
    }
    return folder_ / path;
  }
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_listed(folder_ / name)) return folder_ / name;
  }
  explain_missing_weights();
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> result;
  result.reserve(files_.size());
  for (const auto& entry : files_) result.push_back(entry.first);
  return result;
}

void Checkpoint::open_shards(const Json& index) {
  std::map<std::string, std::shared_ptr<const SafetensorsFile>> shards;
  for (const auto& [tensor_name, entry] : index["weight_map"].members()) {
    // Only the name is checked: a hub cache is made of links that do lead out of the folder.
    const std::string name = entry.string();
    if (name.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos || name.empty() ||
        name == "..") {
      entry.reject("the name of a file in the same folder");
    }
    auto& shard = shards[name];
    if (!shard) shard = std::make_shared<const SafetensorsFile>(folder_ / name);
    if (!shard->entries().contains(tensor_name)) entry.reject("a shard that holds this tensor");
    files_.emplace(tensor_name, shard);
  }
}

void Checkpoint::explain_missing_weights() const {
  if (is_listed(folder_ / "adapter_config.json")) {
    throw FileError(concat(folder_.string(),
                           " holds an adapter; name its base model, and give this "
                           "folder as the adapter"));
  }
  // Its weights may have other names, or be pickled.
  if (is_listed(folder_ / "quantize_config.json") || is_listed(folder_ / "quant_config.json")) {
    throw Unsupported(concat(folder_.string(),
                             " holds a GPTQ or AWQ model; use the original model, which "
                             "anybit quantizes itself"));
  }
  if (has_file_with(folder_, {".gguf"})) {
    throw Unsupported(
        concat(folder_.string(),
               " holds a GGUF model; use the safetensors checkpoint that it was made from"));
  }
  if (has_file_with(folder_, {".bin", ".pt", ".pth", ".ckpt"})) {
    throw Unsupported(
        concat(folder_.string(),
               " holds only pickled weights, which can run code when read; "
               "load the model in transformers and call save_pretrained to get safetensors"));
  }
  throw FileError(
      concat(folder_.string(), " has no model.safetensors and no model.safetensors.index.json"));
}

const SafetensorsFile& Checkpoint::file_of(const std::string& name) const {
  const auto found = files_.find(name);
  if (found == files_.end())
    throw FormatError(concat(folder_.string(), ": tensor ", name, " is missing"));
  return *found->second;
}

Tensor Checkpoint::tensor(const std::string& name) const { return file_of(name).tensor(name); }

TensorType Checkpoint::weights_type(const std::string& name, const Shape& shape) const {
  const SafetensorsFile::Entry& entry = file_of(name).entries().at(name);
  const DType dtype = entry.dtype ? *entry.dtype : tensor(name).dtype();  // That throws, by name.
  if (entry.shape != shape) {
    throw FormatError(concat(folder_.string(), ": tensor ", name, " has shape ", entry.shape,
                             ", but config.json calls for ", shape));
  }
  if (!is_floating(dtype)) {
    throw FormatError(
        concat(folder_.string(), ": tensor ", name, " is ", dtype, ", but must be floating point"));
  }
  return {dtype, shape};
}

Tensor Checkpoint::weights(const std::string& name, const Shape& shape) const {
  weights_type(name, shape);
  return tensor(name);
}

std::vector<FileStamp> Checkpoint::stamps() const {
  std::map<const SafetensorsFile*, bool> seen;
  std::vector<FileStamp> result;
  for (const auto& entry : files_) {
    if (seen.try_emplace(entry.second.get()).second) result.push_back(entry.second->stamp());
  }
  return result;
}

Digest Checkpoint::digest() const {
  Digest all;
  std::map<const SafetensorsFile*, Digest> files;
  for (const auto& [name, file] : files_) {
    const auto [entry, is_new] = files.try_emplace(file.get());
    if (is_new) entry->second = file->digest();
    all = all.then(Digest::of(name)).then(entry->second);
  }
  return all;
}

}  // namespace anybit::io
