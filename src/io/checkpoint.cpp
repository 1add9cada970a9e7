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

std::vector<fs::path> files_with(const fs::path& folder,
                                 std::initializer_list<std::string_view> extensions) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (fs::directory_iterator entry(folder, ignored), end; entry != end; entry.increment(ignored)) {
    for (const std::string_view extension : extensions) {
      if (equal_ignoring_case(entry->path().extension().string(), extension))
        files.push_back(entry->path());
    }
  }
  return files;
}

}  // namespace

std::optional<std::string> tower_name(std::string_view name) {
  if (name.starts_with("model.encoder.")) return std::string(name.substr(6));
  if (name.starts_with("model.")) name.remove_prefix(6);
  for (const std::string_view own : {"vision_tower.vision_model.", "vision_tower.", "vision_model.",
                                     "vision_embedder.", "visual."}) {
    if (name.starts_with(own)) return concat("vision_tower.", name.substr(own.size()));
  }
  for (const std::string_view own : {"connector.", "multi_modal_projector.", "embed_vision."}) {
    if (name.starts_with(own)) return std::string(name);
  }
  return std::nullopt;
}

Checkpoint::Checkpoint(fs::path path, Parts parts) : path_(std::move(path)) {
  if (!is_listed(path_))
    throw FileError(concat("model folder ", path_.string(), " does not exist"));
  if (std::error_code ignored; !fs::is_directory(path_, ignored)) {
    gguf_ = std::make_shared<const GgufModel>(path_);
    config_ = gguf_->config();
    dense_modules_ = config_["dense_modules"].items();
  } else {
    read_configs();
  }
  if (parts == Parts::all) open_tensors();
}

void Checkpoint::open_tensors() {
  parts_ = Parts::all;
  if (gguf_) {
    for (const auto& [name, place] : gguf_->tensors())
      places_.emplace(name, Place{place.file, place.name});
    return;
  }
  const fs::path weights = weights_file();
  if (weights.extension() == ".json") {
    open_shards(Json::read(weights));
  } else {
    const auto file = std::make_shared<const SafetensorsFile>(weights);
    for (const auto& entry : file->entries())
      places_.emplace(entry.first, Place{file, entry.first});
  }
  for (std::size_t i = 0; i < dense_modules_.size(); ++i) {
    const auto file =
        std::make_shared<const SafetensorsFile>(path_ / dense_folder(i) / "model.safetensors");
    for (const auto& entry : file->entries())
      places_.emplace(concat(dense_folder(i), ".", entry.first), Place{file, entry.first});
  }
  // A plain model may have such a file lying about.
  const auto is_packed = [](const auto& named) { return named.first.ends_with(".qweight"); };
  if (const auto file = settings_file();
      file && !quantization_ && std::ranges::any_of(places_, is_packed))
    quantization_ = Json::read(*file);
}

Checkpoint Checkpoint::with_mtp_layers() const {
  Checkpoint other = *this;
  if (!gguf_) return other;
  other.gguf_ = std::make_shared<const GgufModel>(gguf_->mtp_layers());
  other.places_.clear();
  other.open_tensors();
  return other;
}

std::optional<Checkpoint> Checkpoint::tower(const fs::path& mmproj) const {
  if (gguf_ && mmproj.empty()) return std::nullopt;
  Checkpoint own = *this;
  own.is_tower_ = true;
  own.places_.clear();
  if (gguf_) {
    own.path_ = mmproj;
    own.gguf_ = std::make_shared<const GgufModel>(mmproj, *gguf_);
    own.config_ = own.gguf_->config();
    own.open_tensors();
    return own;
  }
  for (const auto& [name, place] : places_) {
    if (const std::optional<std::string> known = tower_name(name))
      own.places_.emplace(*known, place);
  }
  return own.places_.empty() ? std::nullopt : std::optional(own);
}

void Checkpoint::read_configs() {
  if (!is_listed(path_ / "config.json")) weights_file();  // That says what the folder holds.
  config_ = Json::read(path_ / "config.json");
  if (const fs::path file = path_ / "generation_config.json"; is_listed(file))
    generation_config_ = Json::read(file);
  for (std::size_t i = 0; is_listed(path_ / dense_folder(i) / "config.json"); ++i)
    dense_modules_.push_back(Json::read(path_ / dense_folder(i) / "config.json"));
  // MLX writes the first key, and the first versions of compressed-tensors the last.
  quantization_ = config_["quantization"].is_object() ? config_["quantization"]
                                                      : config_["quantization_config"];
  if (!quantization_ && config_["compression_config"].is_object())
    quantization_ = config_["compression_config"];
  // ModelOpt's file. It names no algorithm if only the KV cache is quantized.
  if (const fs::path file = path_ / "hf_quant_config.json"; !quantization_ && is_listed(file)) {
    if (const Json settings = Json::read(file)["quantization"]; settings["quant_algo"])
      quantization_ = settings;
  }
}

std::optional<fs::path> Checkpoint::settings_file() const {
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (is_listed(path_ / name)) return path_ / name;
  }
  return std::nullopt;
}

fs::path Checkpoint::weights_file() const {
  if (const Json named = config_["transformers_weights"]) {
    const std::string name = named.string();
    const fs::path path = fs::path(name).lexically_normal();
    if (!(name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json")) ||
        path.is_absolute() || *path.begin() == "..") {
      named.reject("a safetensors file or index within the folder");
    }
    return path_ / path;
  }
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_listed(path_ / name)) return path_ / name;
  }
  // Older quantizers name their one file as they like.
  if (const auto files = files_with(path_, {".safetensors"});
      (quantization_ || settings_file()) && files.size() == 1)
    return files.front();
  explain_missing_weights();
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> result;
  result.reserve(places_.size());
  for (const auto& entry : places_) result.push_back(entry.first);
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
    if (!shard) shard = std::make_shared<const SafetensorsFile>(path_ / name);
    if (!shard->entries().contains(tensor_name)) entry.reject("a shard that holds this tensor");
    places_.emplace(tensor_name, Place{shard, tensor_name});
  }
}

void Checkpoint::explain_missing_weights() const {
  if (is_listed(path_ / "adapter_config.json")) {
    throw FileError(concat(path_.string(),
                           " holds an adapter; name its base model, and give this "
                           "folder as the adapter"));
  }
  if (const auto files = files_with(path_, {".gguf"}); !files.empty())
    throw FileError(
        concat(path_.string(), " holds GGUF files; name one, such as ", files.front().string()));
  if (!files_with(path_, {".bin", ".pt", ".pth", ".ckpt"}).empty()) {
    throw Unsupported(
        concat(path_.string(),
               " holds only pickled weights, which can run code when read; "
               "load the model in transformers and call save_pretrained to get safetensors"));
  }
  throw FileError(
      concat(path_.string(), " has no model.safetensors and no model.safetensors.index.json"));
}

const Checkpoint::Place& Checkpoint::place_of(const std::string& name) const {
  const auto found = places_.find(name);
  if (found == places_.end())
    throw FormatError(concat(path_.string(), ": tensor ", name, " is missing"));
  return found->second;
}

const TensorFile::Entry& Checkpoint::entry(const std::string& name) const {
  return place_of(name).file->entries().at(name_in_file(name));
}

Tensor Checkpoint::tensor(const std::string& name) const {
  return place_of(name).file->tensor(name_in_file(name));
}

Tensor Checkpoint::bytes(const std::string& name) const {
  return place_of(name).file->bytes(name_in_file(name));
}

void Checkpoint::expect_shape(const std::string& name, const Shape& shape) const {
  const Shape& stored = gguf_ && has(name) ? gguf_->tensors().at(name).shape : entry(name).shape;
  if (stored != shape) {
    throw FormatError(concat(path_.string(), ": tensor ", name_in_file(name), " has shape ", stored,
                             ", but ", config_name(), " calls for ", shape));
  }
}

TensorType Checkpoint::weights_type(const std::string& name, const Shape& shape) const {
  const std::optional<DType>& known = entry(name).dtype;
  const DType dtype = known ? *known : tensor(name).dtype();  // That throws, by name.
  expect_shape(name, shape);
  if (!is_floating(dtype)) {
    throw FormatError(
        concat(path_.string(), ": tensor ", name, " is ", dtype, ", but must be floating point"));
  }
  return {dtype, shape};
}

Tensor Checkpoint::weights(const std::string& name, const Shape& shape) const {
  weights_type(name, shape);
  return gguf_ ? gguf_->tensors().at(name).floats() : tensor(name);
}

std::vector<std::weak_ptr<const MappedFile>> Checkpoint::files() const {
  std::map<const TensorFile*, bool> seen;
  std::vector<std::weak_ptr<const MappedFile>> result;
  for (const auto& [name, place] : places_) {
    if (seen.try_emplace(place.file.get()).second) result.push_back(place.file->mapping());
  }
  return result;
}

Digest Checkpoint::digest() const {
  Digest all;
  const auto is_text = [](const std::string& name) {
    return name.find("language_model.") != std::string::npos;
  };
  if (is_tower_ || (config_["text_config"] && std::ranges::any_of(names(), is_text))) {
    for (const auto& [name, place] : places_) {
      const TensorFile::Entry& own = entry(name);
      if (is_tower_ || is_text(name) || name.starts_with("lm_head."))
        all = all.then(Digest::of(concat(name, own.dtype_name, own.shape)))
                  .then(place.file->digest(&own));
    }
    return all;
  }
  std::map<const TensorFile*, Digest> files;
  for (const auto& [name, place] : places_) {
    const auto [entry, is_new] = files.try_emplace(place.file.get());
    if (is_new) entry->second = place.file->digest();
    all = all.then(Digest::of(name)).then(entry->second);
  }
  return all;
}

}  // namespace anybit::io
