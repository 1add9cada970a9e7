// A generation is an engine's one request, which runs in a session's memory.
#include "anybit/llm/generation.hpp"

#include <deque>

#include "llm/engine/batcher.hpp"
#include "llm/session_parts.hpp"

namespace anybit::llm {

struct Generation::State {
  State(Session& session, const GenerateOptions& options)
      : sequence(session.parts().state),
        cache(options.cache),
        batcher(session.model(), session.parts().runner,
                {.parallel = 1,
                 .memory = SIZE_MAX,
                 .cache = options.cache,
                 .speculation = options.speculation},
                options.speculation.ngrams || options.speculation.draft || options.speculation.head
                    ? 1 + Speculator::kMostDrafts
                    : 1) {}

  SequenceState& sequence;
  std::shared_ptr<PrefixCache> cache;
  Batcher batcher;
  /// Whether a token has been asked for. Until then, the prompt's last logits wait.
  bool has_begun = false;
  bool has_stored_prompt = false;
  /// Picked, but not given out yet.
  std::deque<ScoredToken> ready = {};
  StopReason stop_reason = StopReason::running;
};

Generation::Generation(Session& session, std::span<const std::int32_t> prompt,
                       const GenerateOptions& options) {
  const Stopwatch watch;
  state_ = std::make_shared<State>(session, options);
  State& state = *state_;
  Request request{{prompt.begin(), prompt.end()},
                  options.max_tokens,
                  options.sampling,
                  options.end_tokens,
                  options.filter,
                  options.logprobs};
  request.instead_of_end = options.instead_of_end;
  request.media = options.media;
  request.adapter = session.adapter();
  request.filter_poll = [&state](TokenSpan /*answer*/, double /*seconds*/) {
    return state.has_begun;
  };
  const ModelInfo& info = session.model().info();
  Batcher::Jobs jobs;
  jobs.emplace(0, Job{.sequence = {std::move(request), info, info.context_length},
                      .state = {std::shared_ptr<void>(), &state.sequence},
                      .in_session = true});
  do {
    state.batcher.step(std::exchange(jobs, {}));
    stats_ = state.batcher.running(0).sequence.stats();
    const auto reused = static_cast<std::size_t>(stats_.reused_prefix_len);
    if (options.progress)
      options.progress(state.sequence.computed() - reused, prompt.size() - reused);
  } while (state.sequence.computed() < prompt.size());
  stats_.prefill_seconds = watch.seconds();
}

/// Picks one token or more. The last goes through the model only when another is asked for.
void Generation::advance() {
  State& state = *state_;
  const bool is_first = !std::exchange(state.has_begun, true);
  if (!is_first && state.cache && !std::exchange(state.has_stored_prompt, true))
    state.sequence.store(*state.cache);
  const Stopwatch watch;
  std::vector<Update> updates = state.batcher.resume_filtered();
  while (updates.empty()) updates = state.batcher.step();

  auto& [id, prompt, tokens, stats, error] = updates.front();
  state.ready.assign(std::move_iterator(tokens.begin()), std::move_iterator(tokens.end()));
  state.stop_reason = std::exchange(stats.stop_reason, StopReason::running);
  // The engine's times would include what the caller does between tokens.
  stats.prefill_seconds = stats_.prefill_seconds;
  stats.decode_seconds = stats_.decode_seconds + (is_first ? 0 : watch.seconds());
  stats_ = stats;
}

std::optional<ScoredToken> Generation::next_scored() {
  if (stats_.stop_reason != StopReason::running) return std::nullopt;
  State& state = *state_;
  if (state.ready.empty() && state.stop_reason == StopReason::running) advance();
  if (state.ready.empty()) {
    stats_.stop_reason = state.stop_reason;
    if (state.cache) state.sequence.store(*state.cache);
    return std::nullopt;
  }
  ScoredToken token = std::move(state.ready.front());
  state.ready.pop_front();
  return token;
}

std::optional<std::int32_t> Generation::next() {
  const std::optional<ScoredToken> scored = next_scored();
  return scored ? std::optional(scored->token) : std::nullopt;
}

}  // namespace anybit::llm
