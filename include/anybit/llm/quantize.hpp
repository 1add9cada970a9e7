#pragma once

#include <filesystem>

#include "anybit/llm/model.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

struct QuantizeOptions {
  /// Any but `none`.
  Quantization quantization = Quantization::nf4;
  /// For 4 bits: stores the scales in 8 bits too, which saves about 0.4 bits a weight.
  bool double_quant = false;
  /// Told how many bytes of the checkpoint have been read.
  Progress progress;
  Note note;
};

/// Writes the checkpoint in `folder` to the new folder `out`, as transformers saves one that
/// bitsandbytes has quantized. It holds one tensor at a time, and `out` appears whole or not at
/// all.
void quantize_checkpoint(const std::filesystem::path& folder, const std::filesystem::path& out,
                         const QuantizeOptions& options = {});

}  // namespace anybit::llm
#pragma GCC visibility pop
