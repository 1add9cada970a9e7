// A drafter proposes the next few tokens of running texts. The engine checks them all in one pass,
// so a drafter can change the speed and nothing else.
#pragma once

#include "anybit/llm/engine.hpp"
#include "llm/engine/sequence.hpp"
#include "llm/state/sequence_state.hpp"

namespace anybit::llm {

/// A request that is generating.
struct Stream {
  RequestId id;
  Sequence* sequence;
  const SequenceState* state;
  /// How many draft tokens it is to get.
  std::size_t wanted = 0;
};

class Drafter {
 public:
  virtual ~Drafter() = default;

  /// Before a step: sees the tokens that the stream has gained, and learns how often it is right.
  virtual void follow(const Stream& stream) = 0;
  /// That the stream's draft token number `index` is right, if those before it are; 0 if it has
  /// none.
  virtual double chance(RequestId id, std::size_t index) const = 0;
  /// The time that one more token for every stream takes.
  virtual double seconds() const { return 0; }
  /// Adds up to `wanted` draft tokens to each stream's sequence.
  virtual void propose(std::span<const Stream> streams) = 0;
  virtual void forget(RequestId id) = 0;
};

/// It expects a text to go on as it did the last time that it ended like this.
std::unique_ptr<Drafter> make_ngram_drafter();
/// It proposes the likeliest tokens of `draft`, a smaller model with the same vocabulary.
std::unique_ptr<Drafter> make_model_drafter(std::shared_ptr<const Model> draft,
                                            std::int64_t vocab_size);

/// A running mean, which begins at its first sample.
inline void blend(double& mean, double sample, double weight) {
  mean += (sample - mean) * (mean == 0 ? 1 : weight);
}

}  // namespace anybit::llm
