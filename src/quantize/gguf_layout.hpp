// A model as llama.cpp expects it, but for its tokenizer and its matrices' types.
#pragma once

#include "quantize/source.hpp"

namespace anybit::quantizer {

struct GgufLayout {
  /// Throws Unsupported for a model that it cannot describe.
  explicit GgufLayout(Source& source);

  /// Where the file has a row of a matrix, or an element of a vector.
  std::int64_t place_of(const std::string& name, std::int64_t row) const;

  /// A JSON object.
  std::string metadata;
  /// f32: what each frequency of the rope is divided by, if it is scaled.
  Tensor rope_factors;

 private:
  std::int64_t head_size_;
  bool interleaves_;
};

}  // namespace anybit::quantizer
