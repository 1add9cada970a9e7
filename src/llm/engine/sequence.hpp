// One request's text as it grows. It says which logits it needs and makes tokens of them, and knows
// nothing of batches or pages. That is why its answer cannot depend on those.
//
//   tokens()   [ prompt | answer | draft tokens ]
//              └─── length() ───┘
#pragma once

#include <chrono>
#include <utility>

#include "anybit/llm/request.hpp"
#include "llm/engine/logit_rows.hpp"
#include "llm/media/prompt_media.hpp"
#include "llm/media/timestamps.hpp"

namespace anybit::llm {

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

class Sequence {
 public:
  struct News {
    std::vector<ScoredToken> prompt, tokens;
  };

  /// Throws InvalidArgument.
  Sequence(Request request, const ModelInfo& info, std::int64_t context);

  std::span<const std::int32_t> tokens() const { return tokens_; }
  PromptMedia& media() { return media_; }
  const PromptMedia& media() const { return media_; }
  std::size_t length() const { return length_; }
  bool has_answer() const { return length_ > prompt_length_; }
  /// The first position whose logits are still needed. All before it may come from a cache.
  std::size_t first_wanted() const { return scored_ + 1 < prompt_length_ ? scored_ : length_ - 1; }

  /// How many draft tokens could become a part of the answer.
  std::size_t room_for_drafts() const;
  /// The token that would follow the draft tokens, if these were its logits, or those of the first
  /// tokens. Nothing if none would.
  std::optional<std::int32_t> foresee(std::span<const float> logits);
  void add_draft(std::int32_t token) { tokens_.push_back(token); }
  void drop_drafts() { tokens_.resize(length_); }

  /// Takes the logits of the last `count` positions before `end`, from `first_wanted` on. It picks
  /// tokens as if there were no drafts, for as long as they agree. Gives how many positions were
  /// computed from the right tokens.
  std::size_t take(const LogitRows& logits, std::int64_t first_row, std::int64_t count,
                   std::size_t end);
  /// Lets the filter begin on its next mask.
  void start_filter() const { poll_filter(0); }
  /// Whether `take` has kept the last position's logits, since the filter's mask was not there.
  bool awaits_filter() const { return !waiting_logits_.empty(); }
  /// Picks that token if the mask is there now, and gives whether it has.
  bool resume();
  void drop_waiting_logits() { waiting_logits_.clear(); }
  /// What `take` and `resume` have added since the last call.
  News take_news() { return std::exchange(news_, {}); }

  GenerationStats& stats() { return stats_; }
  bool stopped() const { return stats_.stop_reason != StopReason::running; }

 private:
  void score_prompt(const Tensor& rows);
  /// Gives whether the token is the next draft token.
  bool pick(const std::optional<Shortlist>& shortlist,
            FunctionRef<std::span<const float>()> logits);
  bool poll_filter(double seconds) const {
    return !filter_poll_ || filter_poll_(answer(), seconds);
  }
  std::size_t answer_length() const { return length_ - prompt_length_; }
  std::span<const std::int32_t> answer() const {
    return tokens().subspan(prompt_length_, answer_length());
  }

  PromptMedia media_;
  Tokens tokens_;
  std::size_t prompt_length_;
  std::size_t length_;
  /// The positions of the prompt whose logits have been used, or are not wanted.
  std::size_t scored_;
  std::size_t context_;
  std::size_t max_tokens_;
  std::int64_t vocab_size_;
  Sampler sampler_;
  /// The sampler changes the logits of certain tokens.
  bool names_tokens_;
  Tokens end_tokens_;
  TokenFilter filter_;
  FilterPoll filter_poll_;
  EndFilter instead_of_end_;
  std::optional<TimestampRules> timestamps_;
  std::vector<float> waiting_logits_;
  std::vector<std::uint32_t> allowed_;
  std::optional<int> logprobs_;
  News news_;
  GenerationStats stats_;
};

}  // namespace anybit::llm
