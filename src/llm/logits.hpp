// What is done with a row of logits besides picking a token.
#pragma once

#include "anybit/llm/request.hpp"
#include "core/portable_math.hpp"

namespace anybit::llm {

/// How likely a token is beside the likeliest.
inline float weight_of(float logit, float largest, float temperature) {
  return portable::exp((logit - largest) / temperature);
}

/// Calls `take(i, weight)` for each logit, in order.
void for_each_weight(std::span<const float> logits, float largest, float temperature,
                     const auto& take) {
  // In runs, so that the compiler vectorizes the exponentials.
  constexpr std::size_t kRun = 256;
  float weights[kRun];
  for (std::size_t first = 0; first < logits.size(); first += kRun) {
    const std::size_t count = std::min(kRun, logits.size() - first);
    for (std::size_t i = 0; i < count; ++i)
      weights[i] = weight_of(logits[first + i], largest, temperature);
    for (std::size_t i = 0; i < count; ++i) take(first + i, weights[i]);
  }
}

bool has_penalties(const SamplingOptions& options);

/// The logits with the bias, the penalties and the mask. They are in `buffer` if any of those
/// applies.
std::span<const float> adjust_logits(std::span<const float> logits, const SamplingOptions& options,
                                     const SamplingContext& context, std::vector<float>& buffer);

/// The token with its log probability, and so many of the likeliest.
ScoredToken score_token(std::span<const float> logits, std::int32_t token, int alternatives);

/// Throws InvalidArgument unless the bias names only tokens of this vocabulary.
void check_logit_bias(const SamplingOptions& options, std::int64_t vocab_size);

}  // namespace anybit::llm
