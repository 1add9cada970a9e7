#pragma once

#include <span>

#include "anybit/llm/model.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// How the states of a text's tokens become one vector. These are sentence-transformers' ways.
enum class Pooling : std::uint8_t { cls, mean, mean_sqrt_len_tokens, weightedmean, max, lasttoken };
Pooling parse_pooling(std::string_view name);

struct Text {
  Tokens tokens;
  /// Of a pair, where the second segment begins.
  std::size_t second = SIZE_MAX;
};

struct EmbedOptions {
  Pooling pooling = Pooling::mean;
  /// Scales each vector to length 1.
  bool normalize = false;
  /// So many tokens at the start of each text, its prompt, are read but not pooled.
  std::size_t skip = 0;
  /// Keeps only the first so many elements, before it normalizes. 0 keeps all.
  std::int64_t dimensions = 0;
  /// Told how many tokens have been read.
  Progress progress;
};

/// f32[texts, output_size]: for each text its embedding, or a classifier's logits, for which the
/// options count for nothing. A row does not depend on the other texts. Throws InvalidArgument.
Tensor embed(const Model& model, std::span<const Text> texts, const EmbedOptions& options = {});

}  // namespace anybit::llm
#pragma GCC visibility pop
