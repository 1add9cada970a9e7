// What Qwen's generations share.
#pragma once

#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

/// Whether a layer of a mixture has a plain feed-forward all the same.
bool is_dense_in_qwen(const Config& config, std::int64_t layer);

}  // namespace anybit::llm
