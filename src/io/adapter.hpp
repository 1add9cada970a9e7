// A LoRA adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "io/json.hpp"
#include "io/safetensors.hpp"

namespace anybit::io {

/// What is added to a module's output: scale · (b · a · x + bias).
struct Lora {
  Tensor a;     ///< [rank, inputs]
  Tensor b;     ///< [outputs, rank]
  Tensor bias;  ///< Usually undefined.
  double scale;
  /// For DoRA, [outputs]: the length that each row of weight + scale · b · a is then given.
  Tensor magnitude;
};

/// Rows of an embedding or a head that were trained on their own, and replace the model's.
struct TrainedRows {
  std::vector<std::int64_t> tokens;
  Tensor rows;  ///< [tokens, width]
};

/// The folder's adapter_config.json. Throws Unsupported, by name, for every setting that we do not
/// implement.
Json read_adapter_config(const std::filesystem::path& folder);

/// Names are those of the base model, such as "model.layers.0.mlp.up_proj".
class Adapter {
 public:
  explicit Adapter(const std::filesystem::path& folder);

  /// `shape` is [outputs, inputs]; an embedding's inputs are its rows.
  std::optional<Lora> lora(const std::string& module, const Shape& shape);
  /// `shape` is [vocabulary, width].
  std::optional<TrainedRows> trained_rows(const std::string& module, const Shape& shape);

  /// The adapter may hold whole tensors of the model: in a copy of their module
  /// (`modules_to_save`), or for the module itself, so that a tensor tied to it changes too.
  enum class Saved : bool { anywhere, in_place };
  std::optional<Tensor> replacement(const std::string& name, const Shape& shape,
                                    Saved where = Saved::anywhere);

  /// The first dimension of such a tensor, if it is a matrix with rows.
  std::optional<std::int64_t> replacement_rows(const std::string& name) const;

  /// Throws Unsupported if the model has not asked for one of the tensors.
  void check_all_used(std::string_view explanation) const;
  /// Of the tensors, and of the numbers from the config that were given out with them.
  Digest digest() const { return file_.digest().then(Digest::of(settings_)); }
  std::weak_ptr<const MappedFile> file() const { return file_.mapping(); }

 private:
  std::optional<Tensor> take(const std::string& name, const Shape& shape);
  Tensor require(const std::string& name, const Shape& shape);
  /// With a resized vocabulary, PEFT saves a module's tensors under further names, and ignores
  /// those.
  bool is_spare_copy(const std::string& key) const;
  /// `fallback`, unless a key of the config's `patterns` matches the module.
  Json setting_for(const std::string& module, const char* patterns, const char* fallback) const;

  std::filesystem::path folder_;
  Json config_;
  SafetensorsFile file_;
  std::set<std::string> used_;
  std::string settings_;
};

}  // namespace anybit::io
