// A model in GGUF, told in transformers' terms: its config, its tensors' names, and their rows'
// order.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "io/gguf/file.hpp"
#include "io/quantized/layer.hpp"

namespace anybit::io {

class GgufModel {
 public:
  /// `path` is the file, or any one of its parts.
  explicit GgufModel(const std::filesystem::path& path);

  /// Gives the stored row of a row of ours.
  using RowOrder = std::function<std::int64_t(std::int64_t)>;
  /// A tensor as transformers has it.
  struct Place {
    std::shared_ptr<const GgufFile> file;
    /// Its name there.
    std::string name;
    Shape shape;
    /// What llama.cpp has changed, if anything: the order of the rows, that of the columns as in
    /// `QuantizedLayer`, and the values. The last gives ours back.
    RowOrder stored_row = {};
    Tensor inputs = {};
    double (*restore)(double) = nullptr;
  };
  /// By transformers' names.
  const std::map<std::string, Place>& tensors() const { return tensors_; }
  const Json& config() const { return config_; }

  /// One of `tensors()`, a matrix; or a vector of floats.
  QuantizedLayer layer(const std::string& name) const;
  Tensor vector(const std::string& name) const;
  /// A matrix of `shape` whose rows are some of that tensor's.
  QuantizedLayer rows(const std::string& name, const Shape& shape, RowOrder stored_row) const;

 private:
  std::shared_ptr<const GgufFile> first_;
  std::map<std::string, Place> tensors_;
  Json config_;
};

/// Throws Unsupported unless models of this `general.architecture` load.
void check_gguf_architecture(const std::string& architecture, const std::string& source);

}  // namespace anybit::io
