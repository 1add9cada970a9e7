// A model as llama.cpp expects it, but for its tokenizer and its matrices' types.
//
// The reader of GGUF is the one description of the format. So a file with no weights is written
// first, and read: that shows where each row and column goes, and whether it is the same model.
#pragma once

#include "io/gguf/writer.hpp"
#include "quantize/gguf_keys.hpp"

namespace anybit::quantizer {

class GgufLayout {
 public:
  /// Throws Unsupported for a model that the file could not describe.
  explicit GgufLayout(Source& source);

  const GgufKeys& keys() const { return keys_; }
  /// With all in F32.
  const io::GgufWriter::Entries& entries() const { return entries_; }
  /// Of one of the source's tensors.
  const io::GgufPlace& place_of(const std::string& name) const { return places_.at(name); }
  /// One of those as the file has it in floats.
  Tensor floats(const std::string& name, DType dtype) const;

 private:
  Source& source_;
  GgufKeys keys_;
  io::GgufWriter::Entries entries_;
  io::GgufPlaces places_;
};

}  // namespace anybit::quantizer
