#include "llm/engine/sequence.hpp"

#include <algorithm>
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "core/text.hpp"
#include "llm/batch.hpp"
#include "llm/logits.hpp"

namespace anybit::llm {
namespace {

/// How long a step waits for a mask. Most take far less, and draft tokens need theirs at once.
constexpr double kMaskPatience = 0.001;

SamplingOptions without_suppressed(SamplingOptions sampling, const ModelInfo& info) {
  for (const std::int32_t token : info.suppressed_tokens) sampling.logit_bias[token] = -INFINITY;
  return sampling;
}

}  // namespace

std::string_view to_string(StopReason reason) {
  constexpr std::array kNames{"running",      "end_token", "max_tokens",
                              "context_full", "cancelled", "error"};
  return kNames.at(static_cast<std::size_t>(reason));
}

Sequence::Sequence(Request request, const ModelInfo& info, std::int64_t context)
    : media_(request, info),
      tokens_(std::move(request.prompt)),
      prompt_length_(tokens_.size()),
      length_(prompt_length_),
      scored_(request.score_prompt ? 0 : prompt_length_),
      context_(static_cast<std::size_t>(context)),
      max_tokens_(static_cast<std::size_t>(request.max_tokens)),
      vocab_size_(info.vocab_size),
      sampler_(without_suppressed(request.sampling, info)),
      names_tokens_(has_penalties(request.sampling) || !request.sampling.logit_bias.empty() ||
                    !info.suppressed_tokens.empty()),
      end_tokens_(request.end_tokens.value_or(info.end_tokens)),
      filter_(std::move(request.filter)),
      filter_poll_(std::move(request.filter_poll)),
      instead_of_end_(std::move(request.instead_of_end)),
      logprobs_(request.logprobs) {
  if (request.max_tokens < 0)
    throw InvalidArgument(concat("max_tokens is ", request.max_tokens, ", but must be 0 or more"));
  if (const int count = logprobs_.value_or(0); count < 0 || count > Request::kMostAlternatives) {
    throw InvalidArgument(
        concat("logprobs is ", count, ", but must be from 0 to ", Request::kMostAlternatives));
  }
  check_logit_bias(request.sampling, info.vocab_size);
  check_tokens(info, tokens_, 0, context, /*has_media=*/!request.media.empty());
  if (const auto first = request.first_timestamp) {
    if (end_tokens_.empty() || end_tokens_[0] < 0 || *first <= end_tokens_[0] ||
        *first >= vocab_size_)
      throw InvalidArgument(
          concat("first_timestamp is ", *first, ", but must be a token after the end token"));
    timestamps_ = {end_tokens_[0], *first, info.suppressed_tokens};
  }
  stats_.prompt_tokens = std::ssize(tokens_);
}

std::size_t Sequence::room_for_drafts() const {
  return has_answer() ? std::min(max_tokens_ - answer_length() - 1, context_ - length_) : 0;
}

std::optional<std::int32_t> Sequence::foresee(std::span<const float> logits) {
  std::vector<float> all;
  if (names_tokens_ && std::ssize(logits) < vocab_size_) {
    all.assign(static_cast<std::size_t>(vocab_size_), -INFINITY);
    std::ranges::copy(logits, all.begin());
    logits = all;
  }
  try {
    return sampler_.foresee(logits,
                            {tokens().first(prompt_length_), tokens().subspan(prompt_length_)},
                            tokens_.size() - length_);
  } catch (const Error&) {  // A drafter's logits are no reason for a request to fail.
    return std::nullopt;
  }
}

void Sequence::score_prompt(const Tensor& rows) {
  const std::size_t before = news_.prompt.size();
  news_.prompt.resize(before + static_cast<std::size_t>(rows.shape()[0]));
  parallel_for(rows.shape()[0], 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const auto i = static_cast<std::size_t>(row);
      news_.prompt[before + i] = score_token(rows.slice(row, 1).span<float>(),
                                             tokens_[scored_ + i + 1], logprobs_.value_or(0));
    }
  });
  scored_ += news_.prompt.size() - before;
  if (std::ranges::any_of(news_.prompt, [](const auto& one) { return std::isnan(one.logprob); }))
    throw Error("the model gave a logit that is not finite; its weights are damaged");
}

bool Sequence::pick(const std::optional<Shortlist>& shortlist,
                    FunctionRef<std::span<const float>()> logits) {
  const auto stop = [&](StopReason reason) {
    stats_.stop_reason = reason;
    return false;
  };
  if (max_tokens_ == 0) return stop(StopReason::max_tokens);
  if (filter_ || timestamps_)
    allowed_.assign(static_cast<std::size_t>(ceil_div(vocab_size_, 32)), ~0U);
  if (filter_) filter_(answer(), allowed_);
  if (timestamps_) timestamps_->apply(logits(), answer(), allowed_);
  const SamplingContext context{tokens().first(prompt_length_), answer(), allowed_};
  const std::span<const float> all = shortlist && !logprobs_ ? std::span<const float>() : logits();
  std::int32_t token = shortlist && all.empty() ? sampler_.sample(*shortlist, logits, context)
                                                : sampler_.sample(all, context);
  stats_.decode_steps += has_answer() ? 1 : 0;
  if (std::ranges::count(end_tokens_, token) != 0) {
    const auto other = instead_of_end_ ? instead_of_end_() : std::nullopt;
    if (!other) stats_.end_token = token;
    if (!other) return stop(StopReason::end_token);
    if (token = *other; token < 0 || token >= vocab_size_)
      throw InvalidArgument(concat("instead_of_end gave ", token, ", which is no token"));
  }

  news_.tokens.push_back(logprobs_ ? score_token(all, token, *logprobs_) : ScoredToken{token});
  const bool guessed = length_ < tokens_.size() && tokens_[length_] == token;
  if (!guessed) {
    drop_drafts();
    tokens_.push_back(token);
  }
  ++length_;
  stats_.guessed_right += guessed ? 1 : 0;
  if (answer_length() == max_tokens_) return stop(StopReason::max_tokens);
  return length_ > context_ ? stop(StopReason::context_full) : guessed;
}

std::size_t Sequence::take(const LogitRows& logits, std::int64_t first_row, std::int64_t count,
                           std::size_t end) {
  const std::size_t first = end - static_cast<std::size_t>(count);
  const auto of_prompt = static_cast<std::int64_t>(std::clamp(length_ - 1, first, end) - first);
  if (of_prompt > 0) score_prompt(logits.fetch(first_row, of_prompt));
  stats_.guessed += static_cast<std::int64_t>(tokens_.size() - length_);
  for (std::int64_t row = of_prompt; row < count; ++row) {
    const auto fetch = [&]() -> std::span<const float> {
      return logits.fetch(first_row + row, 1).span<float>();
    };
    if (!poll_filter(kMaskPatience)) {
      const std::span<const float> own = fetch();
      waiting_logits_.assign(own.begin(), own.end());
    } else if (pick(logits.shortlist(first_row + row), fetch)) {
      continue;
    }
    drop_drafts();
    return first + static_cast<std::size_t>(row) + 1;
  }
  return end;
}

bool Sequence::resume() {
  if (!poll_filter(0)) return false;
  const std::vector<float> logits = std::exchange(waiting_logits_, {});
  pick(std::nullopt, [&] { return std::span(logits); });
  return true;
}

}  // namespace anybit::llm
