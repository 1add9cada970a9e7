// The two kinds of output. Each has a check that writes nothing and takes no time.
#pragma once

#include "quantize/source.hpp"

namespace anybit::quantizer {

void check_bitsandbytes(Source& source, const std::filesystem::path& out,
                        const llm::QuantizeOptions& options);
llm::QuantizeReport write_bitsandbytes(const std::filesystem::path& folder,
                                       const std::filesystem::path& out,
                                       const llm::QuantizeOptions& options);

void check_gguf(Source& source, const std::filesystem::path& out, const llm::GgufOptions& gguf);
llm::QuantizeReport write_gguf(const std::filesystem::path& folder,
                               const std::filesystem::path& out,
                               const llm::QuantizeOptions& options, const llm::GgufOptions& gguf);

}  // namespace anybit::quantizer
