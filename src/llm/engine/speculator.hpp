// Decides how many tokens to guess, and guesses them.
//
// A guess is one more row in the batch. It is made if the tokens that it is expected to add, over
// the time that it adds, beat the rate without it. Both times are measured as it goes.
#pragma once

#include "anybit/llm/session.hpp"
#include "llm/engine/sequence.hpp"

namespace anybit::llm {

class Speculator {
 public:
  static constexpr std::size_t kMostGuesses = 15;

  Speculator(SpeculationOptions options, const Model& model);

  /// Adds guesses to a sequence that is generated beside `streams` - 1 others, and gives how many.
  /// The draft model holds one text, so it should be offered to the same sequence each time.
  std::size_t guess(Sequence& sequence, std::size_t streams, bool may_draft);
  /// Before the draft model is offered to another sequence. It keeps only as much of its text as
  /// the prefix cache would give under that one's key, or its speed would tell of the rest.
  void turn_to(const CacheKey& key, std::span<const std::int32_t> text);
  /// After a pass through the model with these streams and guesses, and nothing else.
  void learn(std::size_t streams, std::size_t guesses, double seconds);

 private:
  /// With more, the arithmetic is no longer idle while the weights are read.
  static constexpr std::size_t kMostStreams = 4;

  /// For a number of streams.
  struct Costs {
    /// Of a pass without guesses; 0 until there was one.
    double seconds = 0;
    /// What a guess adds, as a share of that.
    double per_guess = 0.3;
  };

  /// How many guesses pay, if each costs this share of a token's time and has this chance.
  std::size_t worth(double cost, std::size_t most, FunctionRef<double(std::size_t)> chance) const;
  std::size_t draft(Sequence& sequence, double cost, double seconds, std::size_t most);

  SpeculationOptions options_;
  std::int64_t vocab_size_;
  std::array<Costs, kMostStreams> costs_;
  std::optional<Session> draft_;
  Digest draft_key_;
  /// The draft's last guesses, and the position of the first.
  Tokens drafted_;
  std::size_t drafted_at_ = 0;
  double draft_chance_ = 0.8;
  double draft_seconds_ = 0;
};

}  // namespace anybit::llm
