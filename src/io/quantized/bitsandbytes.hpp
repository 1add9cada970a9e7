// Linear layers as transformers saves them with bitsandbytes. docs/formats.md has the layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "anybit/ops/four_bit.hpp"
#include "io/checkpoint.hpp"
#include "io/quantized/layer.hpp"
#include "io/safetensors_writer.hpp"

namespace anybit::io {

/// The layer `name`, whose weight is `shape` [outputs, inputs]; nothing if it is not quantized.
std::optional<QuantizedLayer> read_bitsandbytes(const Checkpoint& checkpoint,
                                                const std::string& name, const Shape& shape);

/// How layers are to be written.
struct LayerFormat {
  /// Not set for LLM.int8.
  std::optional<Quant4> type;
  bool double_quant = false;

  static constexpr std::int64_t kBlocksize = 64;

  /// For config.json, as JSON.
  std::string quantization_config(DType compute) const;
  /// What `write` will write for a weight of this type.
  void declare(SafetensorsWriter::Types& types, const std::string& name,
               const TensorType& weight) const;
  /// `tensors` are the codes and the scales, in the order of `MatrixInputs`.
  void write(SafetensorsWriter& file, const std::string& name, const TensorType& weight,
             const std::vector<Tensor>& tensors) const;
};

}  // namespace anybit::io
