// Qwen4's embeddings of n-grams. Each *head* hashes a text's last few tokens to a row of a table.
// That may be larger than the memory, so it stays in its mapped file, and the host reads only those
// rows.
#pragma once

#include "llm/model_builder.hpp"

namespace anybit::llm {

/// The most tokens that a head hashes.
inline std::int64_t ngram_size(const Config& config) {
  return config["ngram_size"].integer(2, 16, 3);
}

/// The graph's input with `width` columns for each of these modules, whose names end with a dot.
ValueId look_up_ngrams(ModelBuilder& b, std::span<const std::string> modules, std::int64_t width);

}  // namespace anybit::llm
