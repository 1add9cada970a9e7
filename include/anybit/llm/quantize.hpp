#pragma once

#include <filesystem>

#include "anybit/llm/divergence.hpp"
#include "anybit/llm/model.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

struct QuantizeOptions {
  /// Any but `none`.
  Quantization quantization = Quantization::nf4;
  /// For 4 bits: stores the scales in 8 bits too, which saves about 0.4 bits a weight.
  bool double_quant = false;
  /// Told how much of the work is done.
  Progress progress;
  Note note;
  /// Texts of 2 to `Model::kBatchTokens` tokens each, and at least 8 of them. With these, scales
  /// and codes are *tuned*: chosen to change the model's results least. A few are held out for the
  /// report.
  std::vector<Tokens> calibration;
  /// The folder of a LoRA adapter to merge first; none if empty.
  std::filesystem::path adapter;
};

/// For a GGUF file, which is always tuned.
struct GgufOptions {
  /// The most that the whole file takes, for each weight.
  double bits = 5;
  /// A JSON object of further keys, such as the tokenizer's.
  std::string metadata = "{}";
};

struct QuantizeReport {
  /// Of the file with the weights, and how many those are.
  std::size_t bytes = 0;
  std::int64_t weights = 0;
  /// From the original, on the texts that were held out. It counts no tokens unless it was tuned.
  Divergence divergence;
};

/// Writes the checkpoint in `folder` to the new folder `out`, as transformers saves one that
/// bitsandbytes has quantized. It holds a layer or two at a time, and `out` appears whole or not at
/// all. Tuning that was stopped goes on where it was, if it is called in the same way again.
QuantizeReport quantize_checkpoint(const std::filesystem::path& folder,
                                   const std::filesystem::path& out,
                                   const QuantizeOptions& options = {});
/// The same into a new GGUF file, in which each matrix has the type that does most for its bytes.
QuantizeReport quantize_to_gguf(const std::filesystem::path& folder,
                                const std::filesystem::path& out, const QuantizeOptions& options,
                                const GgufOptions& gguf);
/// Throws what either would throw for its arguments, but for the calibration. Not API.
void check_quantize(const std::filesystem::path& folder, const std::filesystem::path& out,
                    const QuantizeOptions& options, const GgufOptions* gguf);
/// Where tuning keeps what it has finished, until `out` is whole. Not API.
std::filesystem::path work_folder_for(const std::filesystem::path& out);

}  // namespace anybit::llm
#pragma GCC visibility pop
