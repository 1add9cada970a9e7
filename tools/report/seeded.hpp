// Models that are made from a seed, so that a report needs no download.
#pragma once

#include <filesystem>
#include <string_view>

#include "llama_shape.hpp"

namespace anybit::report {

inline constexpr ModelShape kLlama8B{"Llama-3.1-8B", 32, 4096, 14336, 32, 8, 128256};
inline constexpr ModelShape kLlama1B{"Llama-3.2-1B", 16, 2048, 8192, 32, 8, 128256};
inline constexpr ModelShape kSmall{"small", 2, 256, 768, 4, 2, 1000};
/// No size of it suits a wide load.
inline constexpr ModelShape kAwkward{"awkward", 2, 90, 203, 3, 1, 101};

/// Writes the model into `folder`, unless it is there, and gives its path. `format` is "f16" for
/// safetensors, or a GGUF type: Q4_0, Q8_0, or Q4_K, where Q6_K holds the embedding and the values.
std::filesystem::path seeded_model(const std::filesystem::path& folder, const ModelShape& shape,
                                   std::string_view format);

}  // namespace anybit::report
