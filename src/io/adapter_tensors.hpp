// The tensors of an adapter, in either container, under the names that PEFT gives them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "io/json.hpp"
#include "io/tensor_file.hpp"

namespace anybit::io {

struct AdapterTensors {
  struct Stored {
    std::string name_in_file;
    Shape shape;
    /// It may be called only once the shape has been held against the model's.
    std::function<Tensor()> read;
  };

  std::shared_ptr<const TensorFile> file;
  /// In the form of adapter_config.json.
  Json config;
  /// By `text_model_name`, or by `tower_name` for those that are listed next.
  std::map<std::string, Stored> tensors;
  std::set<std::string> of_tower;
};

/// A multimodal model's text model is named in one of three ways, by the class that it was loaded
/// with. This gives the name that it has when it is alone.
std::string text_model_name(std::string name);

/// The folder's adapter_config.json. Throws Unsupported, by name, for every setting that we do not
/// implement.
Json read_adapter_config(const std::filesystem::path& folder);

AdapterTensors read_peft_adapter(const std::filesystem::path& folder);
/// A file of llama.cpp's converter, for a model with this config.
AdapterTensors read_gguf_adapter(const std::filesystem::path& path, const Json& model_config);

/// A and B in f32, by the names of their modules.
using LoraMatrices = std::map<std::string, std::array<Tensor, 2>>;
/// adapter_model.safetensors
void write_peft_tensors(const std::filesystem::path& path, const LoraMatrices& matrices);
/// The `general.architecture` of an adapter for this model. Throws Unsupported.
std::string gguf_name_for_adapter(const Json& model_config);
void write_gguf_adapter(const std::filesystem::path& path, const Json& model_config,
                        const LoraMatrices& matrices, double alpha);

}  // namespace anybit::io
