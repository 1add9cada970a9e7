// What is done with a row of logits besides picking a token.
#pragma once

#include "anybit/llm/request.hpp"

namespace anybit::llm {

/// The logits with the bias, the penalties and the mask. They are in `buffer` if any of those
/// applies.
std::span<const float> adjust_logits(std::span<const float> logits, const SamplingOptions& options,
                                     const SamplingContext& context, std::vector<float>& buffer);

/// The token with its log probability, and so many of the likeliest.
ScoredToken score_token(std::span<const float> logits, std::int32_t token, int alternatives);

/// Throws InvalidArgument unless the bias names only tokens of this vocabulary.
void check_logit_bias(const SamplingOptions& options, std::int64_t vocab_size);

}  // namespace anybit::llm
