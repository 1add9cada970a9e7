// A tensor of a GGUF file, as transformers has it.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "io/gguf/file.hpp"
#include "io/quantized/layer.hpp"

namespace anybit::io {

/// Gives the stored row of a row of ours.
using RowOrder = std::function<std::int64_t(std::int64_t)>;

struct GgufPlace {
  std::shared_ptr<const GgufFile> file;
  /// Its name there.
  std::string name;
  Shape shape;
  /// What llama.cpp has changed, if anything: the order of the rows, that of the columns as in
  /// `QuantizedLayer`, and the values. The last two give ours back, and give the file's.
  RowOrder stored_row = {};
  Tensor inputs = {};
  double (*restore)(double) = nullptr;
  double (*convert)(double) = nullptr;
  /// Its tensor `.scale`, if it has one: a factor for the whole matrix, or for each expert.
  std::shared_ptr<const GgufPlace> factors = {};

  /// Row i becomes what was row `order(i)`.
  void reorder(RowOrder order);
  /// Only `count` of its rows.
  GgufPlace part(std::int64_t first, std::int64_t count) const;

  /// As a matrix with a row for each element of its first dimension.
  QuantizedLayer matrix() const;
  /// As a matrix of `shape`, whose rows are those that `order` gives.
  QuantizedLayer rows(const Shape& rows_shape, RowOrder order) const;
  /// In its own shape, if it is stored as floats.
  Tensor floats() const;
};

/// By name.
using GgufPlaces = std::map<std::string, GgufPlace>;

/// Calls `change` for each tensor whose name ends so.
void for_each_tensor(GgufPlaces& tensors, std::string_view end,
                     FunctionRef<void(GgufPlace&)> change);

}  // namespace anybit::io
