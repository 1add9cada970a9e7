// The ways in which a checkpoint can be quantized already.
#pragma once

#include <optional>

#include "io/checkpoint.hpp"
#include "io/quantized/layer.hpp"

namespace anybit::io {

enum class Method : std::uint8_t {
  none,
  bitsandbytes,
  gguf,
  gptq,
  awq,
  compressed_tensors,
  fp8,
  modelopt,
  auto_round,
  mlx,
  mxfp4
};

std::string_view name_of(Method method);
/// Whether the method fixes the form of every layer. bitsandbytes' layers each say what they are,
/// and its head is narrowed as if the model had been quantized while it loads.
inline bool runs_as_stored(Method method) {
  return method != Method::none && method != Method::bitsandbytes;
}

/// Throws Unsupported, saying what to do, for any other, and for settings that we lack.
Method quantization_method(const Checkpoint& checkpoint);

/// Whether the checkpoint has the weights of this module, in any form.
bool has_layer(const Checkpoint& checkpoint, const std::string& name);
/// The module `name`, whose weight is `shape` [outputs, inputs]; nothing if it is a plain tensor.
std::optional<QuantizedLayer> read_quantized(const Checkpoint& checkpoint, const std::string& name,
                                             const Shape& shape);

}  // namespace anybit::io
