// A draft model keeps a state for each stream, and drafts for all of them in one batch.
#include "llm/batch.hpp"
#include "llm/engine/drafter.hpp"
#include "llm/logits.hpp"

namespace anybit::llm {
namespace {

/// How often draft tokens are right, by the probability that the draft model gave them.
class Calibration {
 public:
  double& chance_at(double probability) {
    return chances_.at(
        static_cast<std::size_t>(std::ranges::lower_bound(kBounds, probability) - kBounds.begin()));
  }

 private:
  static constexpr std::array kBounds{0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97};
  std::array<double, kBounds.size() + 1> chances_{0.3, 0.45, 0.55, 0.7, 0.8, 0.9, 0.96, 0.99};
};

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(std::shared_ptr<const Model> model, std::int64_t vocab_size)
      : model_(std::move(model)),
        pool_(expect_generator(model_), Model::kBatchSequences,
              StatePool::Sharing{SIZE_MAX, StatePool::kUsualIdleBytes / 4}),
        runner_(*model_, pool_, Model::kBatchSequences),
        shared_vocabulary_(static_cast<std::size_t>(std::min(vocab_size, pool_.info.vocab_size))) {}

  void follow(const Stream& stream) override {
    Own& own = streams_.try_emplace(stream.id, pool_, *stream.state, latest_).first->second;
    // Texts change, so a draft model that does not pay is tried again after a while.
    if (own.drafted.empty()) blend(own.usual, 1, own.usual > 0.3 ? 0.1 : 0.004);
    const TokenSpan text = stream.sequence->tokens();
    for (std::size_t i = 0; i < own.drafted.size() && own.drafted_at + i < text.size(); ++i) {
      const bool right = own.drafted[i].token == text[own.drafted_at + i];
      blend(own.calibration.chance_at(own.drafted[i].probability), right ? 1 : 0, 0.06);
      blend(own.usual, right ? 1 : 0, 0.05);
      if (!right) break;
    }
    own.drafted.clear();
    own.drafted_at = text.size();
    latest_ = own.calibration;
  }

  double chance(RequestId id) const override { return streams_.at(id).usual; }
  double seconds() const override { return seconds_; }
  void forget(RequestId id) override { streams_.erase(id); }

  void propose(std::span<Stream> streams) override {
    std::vector<Stream*> active;
    try {
      for (Stream& stream : streams) {
        const TokenSpan text = stream.sequence->tokens();
        if (std::cmp_greater(text.size() + stream.room, pool_.info.context_length) ||
            std::ranges::max(text) >= pool_.info.vocab_size)
          continue;
        SequenceState& state = streams_.at(stream.id).state;
        state.restore(text.first(text.size() - 1), nullptr);
        state.rewind(state.computed());
        active.push_back(&stream);
      }
      for (bool is_first = true; !active.empty(); is_first = false)
        active = draft_one(active, is_first);
    } catch (const OutOfMemory&) {  // The engine can do without drafts, but not without memory.
      for (const Stream& stream : streams) streams_.at(stream.id).state.rewind(0);
    }
  }

 private:
  struct Drafted {
    std::int32_t token;
    double probability;
  };

  struct Own {
    Own(StatePool& pool, const SequenceState& followed, const Calibration& first)
        : state(pool, followed), calibration(first) {}

    SequenceState state;
    Calibration calibration;
    /// The chance of a draft token that is still to be made.
    double usual = 0.8;
    /// Its last draft tokens, also one that was not taken, and the position of the first.
    std::vector<Drafted> drafted;
    std::size_t drafted_at = 0;
  };

  /// One batch, which gives the streams that want more. A stream whose text is too long for it gets
  /// no token in this step, so that no step is much longer than the others.
  std::vector<Stream*> draft_one(std::span<Stream* const> streams, bool is_first) {
    std::vector<Piece> pieces;
    std::vector<Stream*> served;
    auto rows = static_cast<std::size_t>(pool_.info.batch_tokens);
    for (Stream* stream : streams) {
      SequenceState& state = streams_.at(stream->id).state;
      const TokenSpan unread = stream->sequence->tokens().subspan(state.computed());
      const bool fits = unread.size() <= rows;
      if (rows > 0) pieces.push_back({&state, fits ? unread : unread.first(rows), fits ? 1U : 0U});
      if (fits) served.push_back(stream);
      rows -= std::min(rows, unread.size());
    }
    const Tensor logits = Tensor::empty(DType::f32, {std::ssize(served), pool_.info.vocab_size});
    const Stopwatch watch;
    runner_.run(pieces, logits);
    if (!is_first) blend(seconds_, watch.seconds(), 0.1);

    std::vector<Stream*> wanting;
    for (std::int64_t row = 0; Stream* stream : served) {
      Own& own = streams_.at(stream->id);
      if (is_first) {  // The next step comes back to here.
        own.state.share();
        own.state.expect_prompt(own.state.computed());
      }
      const auto scores = logits.slice(row++, 1).span<float>().first(shared_vocabulary_);
      const std::optional<std::int32_t> token = stream->sequence->foresee(scores);
      if (!token) continue;
      const double probability = portable::exp(score_token(scores, *token, 0).logprob);
      own.drafted.push_back({*token, probability});
      if (stream->offer(*token, own.calibration.chance_at(probability)) && stream->wants(own.usual))
        wanting.push_back(stream);
    }
    return wanting;
  }

  std::shared_ptr<const Model> model_;
  StatePool pool_;
  BatchRunner runner_;
  std::size_t shared_vocabulary_;
  std::map<RequestId, Own> streams_;
  /// What a new stream starts from.
  Calibration latest_;
  double seconds_ = 0;
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(std::shared_ptr<const Model> draft,
                                            std::int64_t vocab_size) {
  return std::make_unique<ModelDrafter>(std::move(draft), vocab_size);
}

}  // namespace anybit::llm
