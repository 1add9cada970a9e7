// A model's settings as the metadata of a GGUF file, but for its tokenizer.
#pragma once

#include "io/gguf/architectures.hpp"
#include "quantize/source.hpp"

namespace anybit::quantizer {

struct GgufKeys {
  /// A JSON object.
  std::string metadata;
  /// Settings that the file holds as tensors of f32.
  std::map<std::string, Tensor> tensors;
};

/// `shapes` are those of the model's tensors, by their names in the file. What llama.cpp has no key
/// for is mostly left out without a word; `GgufLayout` finds that.
GgufKeys gguf_keys(Source& source, const io::GgufArchitecture& architecture,
                   const std::map<std::string, Shape>& shapes);

}  // namespace anybit::quantizer
