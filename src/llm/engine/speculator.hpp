// Decides which drafter drafts for each stream, and how many tokens.
//
// A draft token is one more row in the batch. It is worth that if the tokens that it is expected to
// add, over the time that it adds, beat the rate without it. Both times are measured as it goes.
#pragma once

#include "llm/engine/drafter.hpp"

namespace anybit::llm {

class Speculator {
 public:
  static constexpr std::size_t kMostDrafts = 15;

  Speculator(const SpeculationOptions& options, const Model& model);

  /// Adds draft tokens to the sequences of all streams of a step.
  void draft(std::span<const Stream> streams);
  /// After a pass through the model with so many streams and draft tokens, and nothing else.
  void learn(std::size_t streams, std::size_t drafts, double seconds);
  void forget(RequestId id);

 private:
  /// With more, the arithmetic is no longer idle while the weights are read.
  static constexpr std::size_t kMostStreams = 4;

  /// For a number of streams.
  struct Costs {
    /// Of a pass without draft tokens; 0 until there was one.
    double seconds = 0;
    /// What a draft token adds, as a share of that.
    double per_draft = 0.3;
  };

  /// How many draft tokens pay, if each costs this share of a token's time and has this chance.
  std::size_t worth(double cost, std::size_t most, FunctionRef<double(std::size_t)> chance) const;

  bool back_off_;
  std::vector<std::unique_ptr<Drafter>> drafters_;
  std::array<Costs, kMostStreams> costs_;
};

}  // namespace anybit::llm
