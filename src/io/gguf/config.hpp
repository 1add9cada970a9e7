// A config.json in the making, from the metadata of a GGUF file.
#pragma once

#include <iomanip>

#include "core/text.hpp"
#include "io/gguf/place.hpp"

namespace anybit::io {

/// A JSON object, as text. A later value replaces an earlier one.
class JsonMembers {
 public:
  template <class... Parts>
  JsonMembers& set(const std::string& name, const Parts&... value) {
    members_[name] = concat(std::boolalpha, std::setprecision(17), value...);
    return *this;
  }
  /// If it is there.
  JsonMembers& copy(const std::string& name, const Json& value) {
    return value ? set(name, value.text()) : *this;
  }
  bool has(const std::string& name) const { return members_.contains(name); }
  std::string text() const;

 private:
  std::map<std::string, std::string> members_;
};

class GgufConfig : public JsonMembers {
 public:
  /// With the settings that all architectures have.
  GgufConfig(std::string_view architecture, const GgufFile& file, GgufPlaces& tensors);

  /// A key that follows the architecture's name.
  Json key(std::string_view name) const { return metadata_[concat(architecture_, ".", name)]; }
  const Json& metadata() const { return metadata_; }
  /// Of a list by layer, the first that is not 0.
  std::int64_t size(std::string_view name, std::optional<std::int64_t> fallback = {}) const;
  bool has_tensor(const std::string& name) const { return tensors_.contains(name); }
  bool has_tensor_ending(std::string_view end) const;
  bool layer_has(std::int64_t layer, std::string_view tensor) const {
    return has_tensor(concat("model.layers.", layer, ".", tensor));
  }
  std::int64_t rows_of(const std::string& tensor, std::int64_t fallback) const {
    return has_tensor(tensor) ? tensors_.at(tensor).shape.rows() : fallback;
  }
  /// But for the MTP layers. An assistant counts all of its own as such.
  std::int64_t layers() const {
    const std::int64_t blocks = key("block_count").integer(1, 4096);
    if (architecture_ == "gemma4-assistant") return blocks;
    return blocks - key("nextn_predict_layers").integer(0, blocks - 1, 0);
  }
  GgufPlaces& tensors() { return tensors_; }
  std::int64_t head_size() const;
  double norm_eps() const;
  bool has_dense_layers() const {
    const Json width = key("feed_forward_length");
    return width && width.text() != "0";
  }
  /// Throws Unsupported if the key has another value.
  void expect(std::string_view name, std::int64_t usual) const;

  /// In each layer that has the matrix `whole`, its last `rows` become `lower` and the others
  /// `upper`.
  void split(const char* whole, const char* upper, const char* lower, std::int64_t rows);
  /// Sets the experts' counts and size, under Qwen's names.
  void read_experts(std::optional<std::int64_t> width = {});
  /// The same with DeepSeek's routing.
  void read_sigmoid_experts();
  /// For a model whose layers with a window have a rope of their own. `rope` must be complete.
  void read_rope_of_windows();
  /// Throws Unsupported if they have one in this file.
  void expect_one_rope() const;
  /// Sets `layer_types`, and gives whether each layer slides. Unless the file says otherwise, every
  /// `period`-th does not.
  std::vector<bool> read_sliding_layers(std::int64_t period);

  /// `rope_parameters`, unless those are set.
  JsonMembers rope;
  /// Whether a size may differ from layer to layer.
  bool has_sizes_by_layer = false;

  std::string finish();

 private:
  void read_rope();
  /// Makes a tensor of factors a list of the rope, if the file has it.
  bool take_factors(const std::string& tensor, const std::string& name);

  std::string architecture_;
  const Json& metadata_;
  GgufPlaces& tensors_;
  bool has_experts_ = false;
  bool has_groups_ = false;
};

}  // namespace anybit::io
