#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "anybit/llm/request.hpp"
#include "anybit/llm/session.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

struct GenerateOptions {
  std::int64_t max_tokens = 256;
  SamplingOptions sampling;
  /// The tokens that end the text; the model's own if not set.
  std::optional<Tokens> end_tokens;
  /// Told how many tokens of the prompt have been computed.
  Progress progress;
  /// Where the prompt is looked up. It is stored there once the first token is out, and the whole
  /// text when it ends.
  std::shared_ptr<PrefixCache> cache;
  /// These two are as in `Request`.
  TokenFilter filter = {};
  std::optional<int> logprobs = {};
  SpeculationOptions speculation = {};
  EndFilter instead_of_end = {};
  /// As in `Request`.
  std::vector<Medium> media = {};
};

/// Continues a prompt token by token:
///
///     Generation generation(session, prompt, options);
///     while (const auto token = generation.next()) use(*token);
class Generation {
 public:
  /// Computes the prompt, or what `session` does not hold of it yet. The session must outlive the
  /// generation, and must not be used for anything else meanwhile.
  Generation(Session& session, std::span<const std::int32_t> prompt,
             const GenerateOptions& options = {});

  /// The next token, or nothing once the text has ended. An end token is not given out.
  std::optional<std::int32_t> next();
  /// The same, with what `logprobs` asks for.
  std::optional<ScoredToken> next_scored();
  const GenerationStats& stats() const { return stats_; }

 private:
  struct State;
  void advance();

  std::shared_ptr<State> state_;
  GenerationStats stats_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
