#include "llm/logits.hpp"

#include <algorithm>
#include <cmath>

#include "core/text.hpp"

namespace anybit::llm {
namespace {

void penalize(std::span<const float> logits, const SamplingOptions& options,
              const SamplingContext& context, std::span<float> adjusted) {
  const auto index = [&](std::int32_t token) {
    if (token < 0 || token >= std::ssize(logits))
      throw InvalidArgument(concat("sample: token ", token, " has no logit"));
    return static_cast<std::size_t>(token);
  };
  for (const auto tokens : {context.prompt, context.answer}) {
    for (const std::int32_t token : tokens) {
      if (token < 0) continue;  // A row of a picture or a recording.
      const auto bias = options.logit_bias.find(token);
      const float logit =
          logits[index(token)] + (bias == options.logit_bias.end() ? 0 : bias->second);
      adjusted[index(token)] =
          logit < 0 ? logit * options.repetition_penalty : logit / options.repetition_penalty;
    }
  }
  Tokens sorted(context.answer.begin(), context.answer.end());
  std::ranges::sort(sorted);
  for (auto first = sorted.begin(), end = first; first != sorted.end(); first = end) {
    end = std::upper_bound(first, sorted.end(), *first);
    adjusted[index(*first)] -=
        options.presence_penalty + options.frequency_penalty * static_cast<float>(end - first);
  }
}

}  // namespace

void check_logit_bias(const SamplingOptions& options, std::int64_t vocab_size) {
  for (const auto& [token, bias] : options.logit_bias) {
    if (token < 0 || token >= vocab_size) {
      throw InvalidArgument(
          concat("logit_bias names token ", token, ", but the vocabulary has ", vocab_size));
    }
  }
}

bool has_penalties(const SamplingOptions& options) {
  return options.repetition_penalty != 1 || options.presence_penalty != 0 ||
         options.frequency_penalty != 0;
}

std::span<const float> adjust_logits(std::span<const float> logits, const SamplingOptions& options,
                                     const SamplingContext& context, std::vector<float>& buffer) {
  const bool penalizes = has_penalties(options);
  if (!penalizes && options.logit_bias.empty() && context.allowed.empty()) return logits;
  check_logit_bias(options, std::ssize(logits));
  buffer.assign(logits.begin(), logits.end());
  for (const auto& [token, bias] : options.logit_bias)
    buffer[static_cast<std::size_t>(token)] += bias;
  if (penalizes) penalize(logits, options, context, buffer);
  for (std::size_t first = 0; !context.allowed.empty() && first < buffer.size(); first += 32) {
    const std::uint32_t word =
        first / 32 < context.allowed.size() ? context.allowed[first / 32] : 0;
    for (std::size_t i = first; i < std::min(first + 32, buffer.size()); ++i)
      buffer[i] = (word >> (i - first) & 1) != 0 ? buffer[i] : -HUGE_VALF;
  }
  return buffer;
}

ScoredToken score_token(std::span<const float> logits, std::int32_t token, int alternatives) {
  const float largest = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for_each_weight(logits, largest, 1, [&](std::size_t /*token*/, float weight) { sum += weight; });
  const auto logprob = [&, log_sum = portable::log(sum)](double logit) {
    return logit - largest - log_sum;
  };
  ScoredToken result{token, logprob(logits[static_cast<std::size_t>(token)])};

  // They hold logits at first. Few tokens beat the last of them, so inserting is rare.
  std::vector<Alternative>& best = result.alternatives;
  for (std::size_t i = 0; alternatives > 0 && i < logits.size(); ++i) {
    if (std::ssize(best) == alternatives) {
      if (!(logits[i] > best.back().logprob)) continue;
      best.pop_back();
    }
    const auto place = std::ranges::find_if(
        best, [&](const Alternative& other) { return logits[i] > other.logprob; });
    best.insert(place, {static_cast<std::int32_t>(i), logits[i]});
  }
  for (Alternative& each : best) each.logprob = logprob(each.logprob);
  return result;
}

}  // namespace anybit::llm
