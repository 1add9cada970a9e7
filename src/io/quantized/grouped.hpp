// What GPTQ, AWQ, compressed-tensors, FP8, ModelOpt and MLX have in common. A layer is a few
// tensors of a safetensors checkpoint: codes, and a scale and perhaps an offset for each group of a
// row. Whether a layer is quantized, and to how many bits, is read from those tensors, so no list
// of modules or pattern in a config has to be matched.
#pragma once

#include <optional>

#include "io/checkpoint.hpp"
#include "io/quantized/layer.hpp"

namespace anybit::io {

/// Writes one row's entries of a table, one for each group.
using ReadGroups = std::function<void(std::int64_t row, std::uint8_t* out)>;
/// Writes codes[count][columns], a byte each. `first` is a multiple of kReadTogether.
using ReadCodes = std::function<void(std::int64_t first, std::int64_t count, std::uint8_t* codes)>;

struct GroupedLayer {
  std::string name;
  /// Without its `group`.
  WeightFormat format;
  /// Of plain scales and offsets.
  DType floats = DType::f32;
  ReadCodes codes;
  ReadGroups scales;
  ReadGroups offsets;
  /// For `ScaleStorage::fp8`.
  std::function<float(std::int64_t row)> row_factors;
  std::int64_t groups = 1;
  /// For each column. Groups may have any length, and need not be neighbours.
  std::vector<std::int32_t> group_of;
};

/// Sorts the columns by their groups. One whose length is no power of two is cut up or padded.
QuantizedLayer with_regular_groups(GroupedLayer layer, const Shape& shape);

/// One of a layer's tensors, whose dtype and size have been checked.
struct StoredTensor {
  std::string dtype;
  std::optional<DType> known_dtype;
  Shape shape;
  Tensor bytes;

  template <class T>
  T at(std::int64_t index) const {
    return load_unaligned<T>(bytes_in(bytes) + index * std::int64_t{sizeof(T)});
  }
};

class LayerTensors {
 public:
  /// `shape` is [outputs, inputs].
  LayerTensors(const Checkpoint& checkpoint, std::string name, const Shape& shape)
      : checkpoint_(checkpoint), name_(std::move(name)), shape_(shape) {}

  const Json& settings() const { return checkpoint_.quantization(); }
  const std::string& name() const { return name_; }
  std::int64_t rows() const { return shape_[0]; }
  std::int64_t columns() const { return shape_[1]; }

  bool has(const char* suffix) const { return checkpoint_.has(name_ + suffix); }
  /// `dtypes` are as safetensors spells them.
  StoredTensor get(const char* suffix, std::initializer_list<std::string_view> dtypes,
                   const std::optional<Shape>& shape = {}) const;
  [[noreturn]] void reject(const char* suffix, const std::string& needs) const;

  /// The one of `choices` at which a row's codes fill `words` words of 32 bits.
  int bits_for(const char* suffix, std::int64_t words, std::initializer_list<int> choices) const;
  /// How many of `length` share each of `count` scales. That need not follow from the two, since
  /// the last group may be short; then it is the one that fits of the sizes that the config has
  /// `stated`.
  std::int64_t group_length(const char* suffix, std::int64_t length, std::int64_t count,
                            const std::vector<std::int64_t>& stated) const;
  /// `GroupedLayer::group_of`: from the tensor `index` if there is one, and otherwise by that.
  std::vector<std::int32_t> groups_of_columns(const char* index, const char* scales,
                                              std::int64_t count,
                                              const std::vector<std::int64_t>& stated) const;

 private:
  const Checkpoint& checkpoint_;
  std::string name_;
  Shape shape_;
};

/// Group g of row r is element r / rows_each · row_stride + g · group_stride.
struct TableLayout {
  std::int64_t groups;
  std::int64_t row_stride;
  std::int64_t group_stride = 1;
  std::int64_t rows_each = 1;
};
ReadGroups table_reader(const StoredTensor& table, const TableLayout& layout);

/// For each method: throws Unsupported for settings that we lack, and reads a layer if it is
/// quantized.
void check_gptq(const Json& settings);
void check_awq(const Json& settings);
void check_compressed_tensors(const Json& settings);
void check_modelopt(const Json& settings);
void check_auto_round(const Json& settings);
void check_mlx(const Json& settings);
std::optional<GroupedLayer> read_gptq(const LayerTensors& layer);
std::optional<GroupedLayer> read_awq(const LayerTensors& layer);
std::optional<GroupedLayer> read_auto_round(const LayerTensors& layer);
/// Also for transformers' FP8, and ModelOpt.
std::optional<GroupedLayer> read_compressed_tensors(const LayerTensors& layer);
std::optional<GroupedLayer> read_mlx(const LayerTensors& layer);

}  // namespace anybit::io
