// An engine's answers, and the plain loop that is their oracle.
#pragma once

#include <cmath>

#include "llm/logits.hpp"
#include "llm/tiny_model.hpp"

namespace anybit::llm {

struct Answer {
  std::vector<ScoredToken> prompt, tokens;
  GenerationStats stats;
};

/// Steps until it is idle, and calls `between` before each step.
inline std::map<RequestId, Answer> drain(
    Engine& engine, const std::function<void(const std::map<RequestId, Answer>&)>& between = {}) {
  std::map<RequestId, Answer> answers;
  do {
    if (between) between(answers);
    for (const Update& update : engine.step()) {
      Answer& answer = answers[update.id];
      EXPECT_EQ(answer.stats.stop_reason, StopReason::running) << "an update after the last";
      answer.prompt.insert(answer.prompt.end(), update.prompt.begin(), update.prompt.end());
      answer.tokens.insert(answer.tokens.end(), update.tokens.begin(), update.tokens.end());
      answer.stats = update.stats;
    }
  } while (!engine.idle());
  return answers;
}

/// Feeds a fresh session and samples, token by token, with nothing of the engine. It takes no
/// adapter by name.
inline std::vector<ScoredToken> alone(const std::shared_ptr<const Model>& model,
                                      const Request& request) {
  Session session(model);
  Sampler sampler(request.sampling);
  const Tokens ends = request.end_tokens.value_or(model->info().end_tokens);
  std::vector<ScoredToken> scored;
  for (Tokens answer; std::ssize(answer) < request.max_tokens;) {
    const std::span<const float> logits =
        session.feed(answer.empty() ? request.prompt : Tokens{answer.back()}).span<float>();
    std::vector<std::uint32_t> allowed(request.filter ? (logits.size() + 31) / 32 : 0, ~0U);
    if (request.filter) request.filter(answer, allowed);
    const std::int32_t token = sampler.sample(logits, {request.prompt, answer, allowed});
    if (std::ranges::count(ends, token) != 0) break;
    answer.push_back(token);
    scored.push_back(request.logprobs ? score_token(logits, token, *request.logprobs)
                                      : ScoredToken{token});
  }
  return scored;
}

}  // namespace anybit::llm
