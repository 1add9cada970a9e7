#include "anybit/llm/generation.hpp"

#include <algorithm>
#include <chrono>

#include "core/text.hpp"

namespace anybit::llm {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

std::string_view to_string(StopReason reason) {
  constexpr std::array kNames{"running", "end_token", "max_tokens", "context_full"};
  return kNames.at(static_cast<std::size_t>(reason));
}

Generation::Generation(Session& session, std::span<const std::int32_t> prompt,
                       const GenerateOptions& options)
    : session_(session),
      cache_(options.cache),
      sampler_(options.sampling),
      end_tokens_(options.end_tokens.value_or(session.model().info().end_tokens)),
      tokens_left_(options.max_tokens) {
  if (tokens_left_ < 0)
    throw InvalidArgument(concat("max_tokens is ", tokens_left_, ", but must be 0 or more"));
  const auto start = Clock::now();
  stats_.prompt_tokens = std::ssize(prompt);
  if (cache_) session.restore(*cache_, prompt);
  stats_.reused_prefix_len = static_cast<std::int64_t>(session.reusable_prefix(prompt));
  logits_ = session.prefill(prompt, options.progress);
  stats_.prefill_seconds = seconds_since(start);
}

std::optional<std::int32_t> Generation::next() {
  const auto stop = [&](StopReason reason) {
    stats_.stop_reason = reason;
    if (cache_) session_.store(*cache_);
    return std::nullopt;
  };
  if (stats_.stop_reason != StopReason::running) return std::nullopt;
  if (tokens_left_ == 0) return stop(StopReason::max_tokens);
  if (last_ && std::ssize(session_.tokens()) >= session_.model().info().context_length) {
    return stop(StopReason::context_full);
  }

  if (cache_ && last_ && stats_.decode_steps == 0) session_.store(*cache_);
  const auto start = Clock::now();
  if (last_) logits_ = session_.feed({&*last_, 1});
  const std::int32_t token = sampler_.sample(logits_.span<float>());
  if (last_) {
    ++stats_.decode_steps;
    stats_.decode_seconds += seconds_since(start);
  }
  if (std::find(end_tokens_.begin(), end_tokens_.end(), token) != end_tokens_.end()) {
    return stop(StopReason::end_token);
  }
  --tokens_left_;
  return last_ = token;
}

}  // namespace anybit::llm
