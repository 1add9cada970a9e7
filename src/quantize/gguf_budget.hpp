// Chooses each matrix's type in a GGUF file, so that the file does the least damage for its size.
#pragma once

#include "quantize/calibration.hpp"
#include "quantize/gguf_layout.hpp"

namespace anybit::quantizer {

Encoding encoding_of(const io::GgufType& type);

class GgufBudget {
 public:
  struct Choice {
    io::GgufWriter::Entry entry;
    /// llama.cpp's number for a file that has mostly this type.
    int file_type;
    /// The KL divergence that it causes.
    double damage = 0;
  };
  struct Matrix {
    /// By size.
    std::vector<Choice> choices;
    std::size_t chosen = 0;
    /// For a tied table, as `Moments::feedback` takes it: its errors also go into the first layer,
    /// where every column counts alike.
    double extra = 0;

    const io::GgufWriter::Entry& entry() const { return choices[chosen].entry; }
  };

  /// Throws InvalidArgument if not even the smallest types fit.
  GgufBudget(Source& source, const GgufLayout& layout, const llm::GgufOptions& options);

  void choose(Calibration& calibration, const Progress& progress);

  /// By the source's names. Its other tensors stay in F32.
  const std::map<std::string, Matrix>& matrices() const { return matrices_; }
  io::GgufWriter::Entries entries() const;
  std::vector<std::string> metadata() const;

 private:
  std::size_t bytes() const;
  Tensor try_out(const Use& use, Inputs& inputs, const WorkFolder& work);
  void spend();

  Source& source_;
  const GgufLayout& layout_;
  const llm::GgufOptions& options_;
  std::vector<Use> uses_;
  std::map<std::string, Matrix> matrices_;
  std::size_t budget_ = 0;
};

}  // namespace anybit::quantizer
