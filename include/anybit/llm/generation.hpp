#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "anybit/llm/sampler.hpp"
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
};

enum class StopReason : std::uint8_t { running, end_token, max_tokens, context_full };

std::string_view to_string(StopReason reason);

struct GenerationStats {
  std::int64_t prompt_tokens = 0;
  /// Those of the prompt that did not have to be computed.
  std::int64_t reused_prefix_len = 0;
  double prefill_seconds = 0;
  /// Forward passes of one token, and their time with sampling included.
  std::int64_t decode_steps = 0;
  double decode_seconds = 0;
  StopReason stop_reason = StopReason::running;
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
  const GenerationStats& stats() const { return stats_; }

 private:
  Session& session_;
  std::shared_ptr<PrefixCache> cache_;
  Sampler sampler_;
  Tokens end_tokens_;
  std::int64_t tokens_left_;
  Tensor logits_;
  /// Given out, but fed only when another is asked for.
  std::optional<std::int32_t> last_;
  GenerationStats stats_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
