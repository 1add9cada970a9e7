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
  SequenceState* state;
  /// How many more draft tokens it can take.
  std::size_t room = 0;
  /// A draft token counts only if it and all before it are right. These are the least chances of
  /// that for which it pays to check one, and to make one and check it.
  double to_check = 0, to_make = 0;
  /// That chance for its last draft token, and the tokens that the step is expected to give it.
  double reached = 1, expected = 1;

  /// Each `chance` is that of one more token, if those before it are right.
  bool wants(double chance) const { return room > 0 && chance > 0 && reached * chance >= to_make; }
  /// Gives whether it has taken the token.
  bool offer(std::int32_t token, double chance) {
    if (reached * chance < to_check) return false;
    sequence->add_draft(token);
    --room;
    expected += reached *= chance;
    return true;
  }
};

class Drafter {
 public:
  virtual ~Drafter() = default;

  /// After a step of a model that has a drafting head: sees the features of the stream's tokens
  /// from `first` on, also those of its prompt.
  virtual void read(const Stream& /*stream*/, std::size_t /*first*/, const Tensor& /*features*/) {}
  /// Before a step: sees the tokens that the stream has gained, and learns how often it is right.
  virtual void follow(const Stream& stream) = 0;
  /// That the stream's first draft token will be right; 0 if it has none.
  virtual double chance(RequestId id) const = 0;
  /// The time that one more token for every stream takes.
  virtual double seconds() const { return 0; }
  /// Offers draft tokens to streams that want one, for as long as they want more.
  virtual void propose(std::span<Stream> streams) = 0;
  virtual void forget(RequestId id) = 0;
};

/// It expects a text to go on as it did the last time that it ended like this.
std::unique_ptr<Drafter> make_ngram_drafter();
/// It samples from `options.draft`, a smaller model with the same vocabulary.
std::unique_ptr<Drafter> make_model_drafter(const SpeculationOptions& options,
                                            std::int64_t vocab_size);
/// It samples from the model's drafting head. The streams' states are in `pool`.
std::unique_ptr<Drafter> make_head_drafter(const EngineOptions& options, const Model& model,
                                           StatePool& pool);

/// A running mean, which begins at its first sample.
inline void blend(double& mean, double sample, double weight) {
  mean += (sample - mean) * (mean == 0 ? 1 : weight);
}

}  // namespace anybit::llm
