#include "llm/engine/speculator.hpp"

#include <algorithm>

namespace anybit::llm {
namespace {

/// A running mean, which begins at its first sample.
void blend(double& mean, double sample, double weight) {
  mean += (sample - mean) * (mean == 0 ? 1 : weight);
}

}  // namespace

Speculator::Speculator(SpeculationOptions options, const Model& model)
    : options_(std::move(options)), vocab_size_(model.info().vocab_size) {
  for (const Plan::Step& step : model.plan()->steps()) {
    if (step.backend->capabilities().batch_dependent) options_ = {};
  }
  if (options_.draft) draft_.emplace(options_.draft);
}

std::size_t Speculator::worth(double cost, std::size_t most,
                              FunctionRef<double(std::size_t)> chance) const {
  if (!options_.back_off) return std::min<std::size_t>(most, 3);
  double reached = 1;
  double tokens = 1;
  for (std::size_t count = 0; count < most; ++count) {
    reached *= chance(count);
    if (reached / cost < tokens / (1 + cost * static_cast<double>(count))) return count;
    tokens += reached;
  }
  return most;
}

std::size_t Speculator::guess(Sequence& sequence, std::size_t streams, bool may_draft) {
  sequence.drop_guesses();
  const Costs& costs = costs_[std::min(streams, kMostStreams) - 1];
  if (options_.back_off && (streams > kMostStreams || costs.seconds == 0)) return 0;
  const std::size_t most =
      std::min(sequence.room_for_guesses(), std::max<std::size_t>(kMostGuesses / streams, 1));
  // A step gives a token to each stream, and a guess to one.
  const double cost = costs.per_guess * static_cast<double>(streams);

  NGrams& ngrams = sequence.ngrams();
  if (options_.ngrams) ngrams.follow(sequence.tokens());
  const bool drafts = may_draft && draft_;
  if (ngrams.has_guess() && (!drafts || ngrams.chance(0) >= draft_chance_)) {
    const std::size_t count = worth(cost, most, [&](std::size_t i) { return ngrams.chance(i); });
    for (std::size_t i = 0; i < count; ++i) sequence.guess(sequence.tokens()[ngrams.source() + i]);
    return count;
  }
  return drafts ? draft(sequence, cost, costs.seconds / static_cast<double>(streams), most) : 0;
}

void Speculator::turn_to(const CacheKey& key, std::span<const std::int32_t> text) {
  if (!draft_) return;
  const bool same_key = std::exchange(draft_key_, key.digest) == key.digest;
  draft_->rewind(same_key ? draft_->reusable_prefix(text) / key.step * key.step : 0);
  drafted_.clear();
}

std::size_t Speculator::draft(Sequence& sequence, double cost, double seconds, std::size_t most) {
  if (!draft_) return 0;
  const auto text = sequence.tokens();
  for (std::size_t i = 0; i < drafted_.size() && drafted_at_ + i < text.size(); ++i) {
    const bool right = drafted_[i] == text[drafted_at_ + i];
    blend(draft_chance_, right ? 1 : 0, 0.05);
    if (!right) break;
  }
  drafted_.clear();
  drafted_at_ = text.size();

  const std::size_t count = worth(cost + (seconds > 0 ? draft_seconds_ / seconds : 0), most,
                                  [&](std::size_t) { return draft_chance_; });
  // The text may change, so a draft that does not pay is tried again after a while.
  if (count == 0) blend(draft_chance_, 1, 0.004);
  const ModelInfo& info = draft_->model().info();
  if (count == 0 || std::cmp_greater(text.size() + count, info.context_length) ||
      std::ranges::max(text) >= info.vocab_size)
    return 0;
  // A long prompt is read in pieces, so that no step is much longer than the others.
  const std::size_t reach = draft_->reusable_prefix(text) + Model::kBatchTokens;
  Tensor logits = draft_->prefill(text.first(std::min(text.size(), reach)));
  if (reach < text.size()) return 0;

  while (true) {
    const auto shared = logits.span<float>().first(
        static_cast<std::size_t>(std::min(vocab_size_, info.vocab_size)));
    drafted_.push_back(
        static_cast<std::int32_t>(std::ranges::max_element(shared) - shared.begin()));
    sequence.guess(drafted_.back());
    if (drafted_.size() == count) return count;
    const Stopwatch watch;
    logits = draft_->feed({&drafted_.back(), 1});
    blend(draft_seconds_, watch.seconds(), 0.1);
  }
}

void Speculator::learn(std::size_t streams, std::size_t guesses, double seconds) {
  if (streams > kMostStreams) return;
  Costs& costs = costs_[streams - 1];
  if (guesses == 0) return blend(costs.seconds, seconds, 0.2);
  if (costs.seconds == 0) return;
  // The upper bound lets the surest guesses go on, which is what corrects a cost that is too high.
  const double cost = (seconds / costs.seconds - 1) / static_cast<double>(guesses);
  blend(costs.per_guess, std::clamp(cost, 0.04, 0.8), 0.2);
}

}  // namespace anybit::llm
