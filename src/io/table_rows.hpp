// A table that is too large to load, and of which a few rows are read at a time.
#pragma once

#include "io/checkpoint.hpp"
#include "io/quantized/layer.hpp"

namespace anybit::io {

struct MappedTable {
  std::int64_t rows = 0;
  /// Those rows as a matrix, which must be read while they are there. It keeps the files open.
  std::function<QuantizedLayer(std::span<const std::int64_t>)> some;
};

/// The tensor `module.weight`, or `module.shard_0.weight` and those after it, one below the other.
/// In safetensors they are floats, or FP8 with one `module.weight_scale`. Throws FormatError or
/// Unsupported.
MappedTable open_table(const Checkpoint& checkpoint, const std::string& module,
                       std::int64_t columns);

}  // namespace anybit::io
