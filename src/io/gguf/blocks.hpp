// GGUF's types of tensors. A row is a sequence of *blocks*, each with its codes and its scales.
#pragma once

#include <string_view>

#include "io/quantized/layer.hpp"

namespace anybit::io {

struct GgufType {
  std::uint32_t id;
  std::string_view name;
  /// Of one block. They are 0 for a type that we know only by its name.
  std::int64_t weights = 0;
  std::int64_t bytes = 0;
  WeightFormat format;
  /// As `ops::storage_types` takes it.
  DType floats = DType::f16;
  /// Reads the blocks from `begin` to `end`. Null for floats.
  void (*read)(const std::uint8_t* begin, const std::uint8_t* end, RowOut out) = nullptr;
  /// For the family `vectors`: its entries, with the byte for even weights as the low one.
  std::span<const std::uint16_t> grid = {};
  /// Of every eight weights, an even number are negative.
  bool even_signs = false;
};

std::span<const GgufType> gguf_types();
/// The name must be one of theirs.
const GgufType& gguf_type(std::string_view name);

}  // namespace anybit::io
