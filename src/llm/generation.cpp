#include "anybit/llm/generation.hpp"

#include <deque>

#include "llm/engine/speculator.hpp"

namespace anybit::llm {

struct Generation::State {
  Session& session;
  std::shared_ptr<PrefixCache> cache;
  Sequence sequence;
  Speculator speculator;
  /// Those of the prompt, until the first token is picked.
  Tensor logits = {};
  /// Picked, but not given out yet.
  std::deque<ScoredToken> ready = {};
};

Generation::Generation(Session& session, std::span<const std::int32_t> prompt,
                       const GenerateOptions& options) {
  const ModelInfo& info = session.model().info();
  Request request{{prompt.begin(), prompt.end()},
                  options.max_tokens,
                  options.sampling,
                  options.end_tokens,
                  options.filter,
                  options.logprobs};
  state_ = std::make_shared<State>(State{session,
                                         options.cache,
                                         {std::move(request), info, info.context_length},
                                         {options.speculation, session.model()}});
  const Stopwatch watch;
  GenerationStats& stats = state_->sequence.stats();
  if (options.cache) session.restore(*options.cache, prompt);
  stats.reused_prefix_len = static_cast<std::int64_t>(session.reusable_prefix(prompt));
  state_->logits = session.prefill(prompt, options.progress);
  stats.prefill_seconds = watch.seconds();
  stats_ = stats;
}

/// Picks one token or more. The last is fed only when another is asked for.
void Generation::advance() {
  auto& [session, cache, sequence, speculator, logits, ready] = *state_;
  if (logits.defined()) {
    sequence.take(logits, session.tokens().size());
    logits = {};
  } else {
    if (cache && stats_.decode_steps == 0) session.store(*cache);
    const Stopwatch watch;
    const std::size_t guesses = speculator.guess(sequence, 1, /*may_draft=*/true);
    const Stopwatch pass;
    session.rewind(sequence.length() - 1);  // In case the call before this one threw.
    const auto fed = sequence.tokens().subspan(session.tokens().size());
    const Tensor rows = guesses == 0 ? session.feed(fed) : session.feed_all(fed);
    speculator.learn(1, guesses, pass.seconds());
    session.rewind(sequence.take(rows, session.tokens().size()));
    sequence.stats().decode_seconds += watch.seconds();
  }
  for (ScoredToken& token : sequence.take_news().tokens) ready.push_back(std::move(token));
}

std::optional<ScoredToken> Generation::next_scored() {
  if (stats_.stop_reason != StopReason::running) return std::nullopt;
  State& state = *state_;
  if (state.ready.empty() && !state.sequence.stopped()) advance();
  stats_ = state.sequence.stats();
  if (state.ready.empty()) {
    if (state.cache) state.session.store(*state.cache);
    return std::nullopt;
  }
  stats_.stop_reason = StopReason::running;
  ScoredToken token = std::move(state.ready.front());
  state.ready.pop_front();
  return token;
}

std::optional<std::int32_t> Generation::next() {
  const std::optional<ScoredToken> scored = next_scored();
  return scored ? std::optional(scored->token) : std::nullopt;
}

}  // namespace anybit::llm
