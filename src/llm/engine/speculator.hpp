// Decides which drafter drafts for each stream, and how many tokens.
//
// A draft token is one more row in the batch. It is worth that if the tokens that it is expected to
// add, over the time that it adds, beat the rate of the last steps. All is measured as it goes.
#pragma once

#include "llm/engine/drafter.hpp"

namespace anybit::llm {

class Speculator {
 public:
  static constexpr std::size_t kMostDrafts = 15;

  /// The streams' states are in `pool`.
  Speculator(const EngineOptions& engine, const Model& model, StatePool& pool);

  /// Whether `read` has to follow each step. It is as in `Drafter`.
  bool reads_features() const { return head_ != nullptr; }
  void read(const Stream& stream, std::size_t first, const Tensor& features) {
    head_->read(stream, first, features);
  }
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
    /// Running means of a step's tokens for each stream, and of its time in plain passes.
    double tokens = 1, passes = 1;
  };

  bool back_off_;
  std::vector<std::unique_ptr<Drafter>> drafters_;
  Drafter* head_ = nullptr;
  std::array<Costs, kMostStreams> costs_;
};

}  // namespace anybit::llm
