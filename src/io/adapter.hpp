// What a LoRA adapter changes in each module of a model.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "io/adapter_tensors.hpp"
#include "io/experts.hpp"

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

/// Names are those of the base model, such as "model.layers.0.mlp.up_proj".
class Adapter {
 public:
  /// `path` is PEFT's folder, or a GGUF file.
  Adapter(const std::filesystem::path& path, const Json& model_config);

  /// `shape` is [outputs, inputs]; an embedding's inputs are its rows.
  std::optional<Lora> lora(const std::string& module, const Shape& shape);
  /// The matrices of all experts, stacked: a is [count · rank, inputs], b [count · outputs, rank].
  std::optional<Lora> lora(const ExpertLayer& layer);
  /// `shape` is [vocabulary, width].
  std::optional<TrainedRows> trained_rows(const std::string& module, const Shape& shape);

  /// The adapter may hold whole tensors of the model: in a copy of their module
  /// (`modules_to_save`), or for the module itself, so that a tensor tied to it changes too.
  enum class Saved : bool { anywhere, in_place };
  std::optional<Tensor> replacement(const std::string& name, const Shape& shape,
                                    Saved where = Saved::anywhere);

  /// The first dimension of such a tensor, if it is a matrix with rows.
  std::optional<std::int64_t> replacement_rows(const std::string& name) const;

  /// Throws Unsupported if the model, or its tower, has not asked for one of its tensors.
  void check_all_used(std::string_view explanation, bool of_tower = false) const;
  bool changes_tower() const { return !stored_.of_tower.empty(); }
  const Json& config() const { return config_; }
  /// Of the tensors, and of the numbers from the config that were given out with them.
  Digest digest() const { return stored_.file->digest().then(Digest::of(settings_)); }
  std::weak_ptr<const MappedFile> file() const { return stored_.file->mapping(); }

 private:
  struct Size {
    std::int64_t rank;
    double scale;
  };

  const AdapterTensors::Stored* find(const std::string& name) const;
  /// Of the module that has this A, or of one of that module's parameters.
  Size rank_and_scale(const AdapterTensors::Stored& first, const std::string& parameter = "");
  std::optional<Lora> lora_of_modules(const ExpertLayer& layer);
  std::optional<Tensor> take(const std::string& name, const Shape& shape);
  Tensor require(const std::string& name, const Shape& shape);
  /// With a resized vocabulary, PEFT saves a module's tensors under further names, and ignores
  /// those.
  bool is_spare_copy(const std::string& key) const;
  /// `fallback`, unless a key of the config's `patterns` matches the module.
  Json setting_for(const std::string& module, const char* patterns, const char* fallback) const;

  std::filesystem::path path_;
  bool is_gguf_;
  AdapterTensors stored_;
  Json config_;
  std::set<std::string> used_;
  std::string settings_;
};

}  // namespace anybit::io
