#include "quantize/outputs.hpp"
#include "quantize/work_folder.hpp"

namespace anybit::llm {

QuantizeReport quantize_checkpoint(const std::filesystem::path& folder,
                                   const std::filesystem::path& out,
                                   const QuantizeOptions& options) {
  return quantizer::write_bitsandbytes(folder, out, options);
}

QuantizeReport quantize_to_gguf(const std::filesystem::path& folder,
                                const std::filesystem::path& out, const QuantizeOptions& options,
                                const GgufOptions& gguf) {
  return quantizer::write_gguf(folder, out, options, gguf);
}

void check_quantize(const std::filesystem::path& folder, const std::filesystem::path& out,
                    const QuantizeOptions& options, const GgufOptions* gguf) {
  quantizer::Source source(folder, options);
  if (gguf != nullptr) return quantizer::check_gguf(source, out, *gguf);
  quantizer::check_bitsandbytes(source, out, options);
}

std::filesystem::path work_folder_for(const std::filesystem::path& out) {
  return quantizer::WorkFolder::place_for(out);
}

}  // namespace anybit::llm
