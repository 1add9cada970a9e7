// A draft model keeps a state for each stream, and drafts for all of them in one batch.
#include "llm/batch.hpp"
#include "llm/engine/logit_drafter.hpp"

namespace anybit::llm {
namespace {

class ModelDrafter final : public LogitDrafter {
 public:
  ModelDrafter(const SpeculationOptions& options, std::int64_t vocab_size)
      : LogitDrafter(options),
        model_(options.draft),
        pool_(expect_generator(model_), Model::kBatchSequences,
              StatePool::Sharing{SIZE_MAX, StatePool::kUsualIdleBytes / 4}),
        runner_(*model_, pool_, Model::kBatchSequences),
        shared_vocabulary_(static_cast<std::size_t>(std::min(vocab_size, pool_.info.vocab_size))) {}

  void forget(RequestId id) override {
    LogitDrafter::forget(id);
    drop_state(id);
  }

 private:
  bool prepare(const Stream& stream) override {
    const TokenSpan text = stream.sequence->tokens();
    if (std::cmp_greater(text.size() + stream.room, pool_.info.context_length) ||
        std::ranges::max(text) >= pool_.info.vocab_size || std::ranges::any_of(text, is_media))
      return false;
    SequenceState& state = states_.try_emplace(stream.id, pool_, *stream.state).first->second;
    state.restore(text.first(text.size() - 1), nullptr);
    state.rewind(state.computed());
    return true;
  }

  /// A stream whose text is too long for the batch gets no token in this step, so that no step is
  /// much longer than the others.
  Streams draft_one(const Streams& streams, bool is_first) override {
    std::vector<Piece> pieces;
    Streams served;
    auto rows = static_cast<std::size_t>(pool_.info.batch_tokens);
    for (Stream* stream : streams) {
      SequenceState& state = states_.at(stream->id);
      const TokenSpan unread = stream->sequence->tokens().subspan(state.computed());
      const bool fits = unread.size() <= rows;
      if (rows > 0) pieces.push_back({&state, fits ? unread : unread.first(rows), fits ? 1U : 0U});
      if (fits) served.push_back(stream);
      rows -= std::min(rows, unread.size());
    }
    const Tensor logits = Tensor::empty(DType::f32, {std::ssize(served), pool_.info.vocab_size});
    runner_.run(pieces, logits);

    Streams wanting;
    for (std::int64_t row = 0; Stream* stream : served) {
      if (SequenceState& state = states_.at(stream->id); is_first) {
        state.share();
        state.expect_prompt(state.computed());  // The next step comes back to here.
      }
      if (offer(*stream, logits.slice(row++, 1).span<float>().first(shared_vocabulary_)))
        wanting.push_back(stream);
    }
    return wanting;
  }

  void drop_state(RequestId id) override { states_.erase(id); }

  std::shared_ptr<const Model> model_;
  StatePool pool_;
  BatchRunner runner_;
  std::size_t shared_vocabulary_;
  std::map<RequestId, SequenceState> states_;
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(const SpeculationOptions& options,
                                            std::int64_t vocab_size) {
  return std::make_unique<ModelDrafter>(options, vocab_size);
}

}  // namespace anybit::llm
