// What can be asked of a model's continuation of a prompt, and what comes back. `Generation` serves
// one request, and `Engine` many at once.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "anybit/llm/model.hpp"
#include "anybit/llm/sampler.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// Says which tokens may follow the answer so far, as in `SamplingContext::allowed`. All bits are
/// set when it is called. Each call has one token more than the one before.
using TokenFilter =
    std::function<void(std::span<const std::int32_t> answer, std::span<std::uint32_t> allowed)>;

/// For a filter that works in another thread. It starts on the mask that follows `answer` unless it
/// has, and gives whether that is there within `seconds`, so that the filter would return at once.
using FilterPoll = std::function<bool(std::span<const std::int32_t> answer, double seconds)>;

/// Is asked when the model has picked an end token. If it gives another token, the text goes on
/// with that one.
using EndFilter = std::function<std::optional<std::int32_t>()>;

struct Request {
  static constexpr int kMostAlternatives = 100;

  Tokens prompt;
  std::int64_t max_tokens = 256;
  SamplingOptions sampling = {};
  /// The tokens that end the text; the model's own if not set.
  std::optional<Tokens> end_tokens = {};
  TokenFilter filter = {};
  /// If set, each token comes with its log probability, and with so many alternatives.
  std::optional<int> logprobs = {};
  /// The same for the prompt's tokens but the first. None of the prompt is then reused.
  bool score_prompt = false;
  /// A name from `ModelOptions::adapters`; none if empty.
  std::string adapter = {};
  /// If set, an `Engine` shares computed prefixes only among the requests that have this scope, and
  /// only in whole pages. A request then cannot guess another's prompt a token at a time.
  std::optional<std::string> cache_scope = {};
  /// With this, an `Engine` goes on with its other requests while the filter works.
  FilterPoll filter_poll = {};
  EndFilter instead_of_end = {};
  /// The prompt has a `kMediaToken` for each of their rows, in their order.
  std::vector<Medium> media = {};
  /// For Whisper: the token of the timestamp 0.00. The answer is then segments between timestamps.
  std::optional<std::int32_t> first_timestamp = {};
};

struct Alternative {
  std::int32_t token;
  double logprob;
  bool operator==(const Alternative& other) const = default;
};

/// Log probabilities are the model's own: from before the temperature, penalties, bias and filter.
struct ScoredToken {
  std::int32_t token;
  /// 0 unless it was asked for.
  double logprob = 0;
  /// The likeliest first. The token itself may be among them.
  std::vector<Alternative> alternatives = {};
  bool operator==(const ScoredToken& other) const = default;
};

/// Speculation guesses the next few tokens, and checks them all in one pass through the model. That
/// changes the speed and nothing else. A backend whose bits depend on the batch gets none.
struct SpeculationOptions {
  /// Guesses that the text goes on as it did where its last tokens stood before.
  bool ngrams = false;
  /// A smaller model with the same vocabulary, which guesses.
  std::shared_ptr<const Model> draft = {};
  /// Guesses only while the measured gain outweighs the measured cost.
  bool back_off = true;
  /// Lets the model's drafting head guess, if it was loaded with one.
  bool head = false;
  /// Sees the logits that a draft model or a head gives for the token after `text`, whose last
  /// `drafts` tokens are guesses. They may cover only the first tokens. Not API.
  std::function<void(std::span<const std::int32_t> text, std::size_t drafts,
                     std::span<const float> logits)>
      watch = {};
};

enum class StopReason : std::uint8_t {
  running,
  end_token,
  max_tokens,
  context_full,
  cancelled,
  error
};

std::string_view to_string(StopReason reason);

struct GenerationStats {
  std::int64_t prompt_tokens = 0;
  /// Those of the prompt that did not have to be computed.
  std::int64_t reused_prefix_len = 0;
  double prefill_seconds = 0;
  /// The tokens that were picked after the first, and their time with sampling included.
  std::int64_t decode_steps = 0;
  double decode_seconds = 0;
  StopReason stop_reason = StopReason::running;
  /// The tokens that speculation guessed, and how many of them were right.
  std::int64_t guessed = 0;
  std::int64_t guessed_right = 0;
  /// The one that ended the answer, if one did.
  std::optional<std::int32_t> end_token = {};
};

}  // namespace anybit::llm
#pragma GCC visibility pop
