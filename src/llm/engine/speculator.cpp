#include "llm/engine/speculator.hpp"

#include <algorithm>

namespace anybit::llm {

Speculator::Speculator(const EngineOptions& engine, const Model& model, StatePool& pool)
    : back_off_(engine.speculation.back_off) {
  const SpeculationOptions& options = engine.speculation;
  for (const Plan::Step& step : model.plan()->steps()) {
    if (step.backend->capabilities().batch_dependent) return;
  }
  if (options.ngrams) drafters_.push_back(make_ngram_drafter());
  if (options.draft) drafters_.push_back(make_model_drafter(options, model.info().vocab_size));
  try {
    if (options.head && model.head() != nullptr)
      head_ = drafters_.emplace_back(make_head_drafter(engine, model, pool)).get();
  } catch (const OutOfMemory&) {
    return;  // The engine can do without it.
  }
}

void Speculator::draft(std::span<const Stream> streams) {
  if (streams.empty() || drafters_.empty()) return;
  Costs& costs = costs_[std::min(streams.size(), kMostStreams) - 1];
  if (back_off_ && (streams.size() > kMostStreams || costs.seconds == 0)) return;
  const std::size_t share =
      std::clamp<std::size_t>(kMostDrafts / streams.size(), 1, back_off_ ? kMostDrafts : 3);
  const auto count = static_cast<double>(streams.size());
  const double speedup = back_off_ ? std::max(costs.tokens / costs.passes, 1.0) : 0;
  const auto passes_of = [&](const Drafter& drafter) {
    return costs.seconds > 0 ? drafter.seconds() / costs.seconds : 0;
  };
  // A step gives a token to each stream, and a draft token is for one.
  const double to_check = costs.per_draft * count;

  std::map<Drafter*, std::vector<Stream>> chosen;
  for (Stream stream : streams) {
    stream.sequence->drop_drafts();
    for (const auto& drafter : drafters_) drafter->follow(stream);
    Drafter& best = **std::ranges::max_element(drafters_, {}, [&](const auto& drafter) {
      return drafter->chance(stream.id) - speedup * passes_of(*drafter);
    });
    stream.room = std::min(stream.sequence->room_for_drafts(), share);
    stream.to_check = speedup * to_check;
    stream.to_make = speedup * (to_check + passes_of(best));
    if (stream.wants(best.chance(stream.id))) chosen[&best].push_back(stream);
  }

  double gained = 0;
  double passes = 1;
  for (auto& [drafter, own] : chosen) {
    drafter->propose(own);
    std::size_t longest = 0;
    for (const Stream& stream : own) {
      const std::size_t drafts = stream.sequence->tokens().size() - stream.sequence->length();
      longest = std::max(longest, drafts);
      gained += stream.expected - 1;
      passes += costs.per_draft * static_cast<double>(drafts);
    }
    passes += passes_of(*drafter) * static_cast<double>(longest);
  }
  blend(costs.tokens, 1 + gained / count, 0.1);
  blend(costs.passes, passes, 0.1);
}

void Speculator::learn(std::size_t streams, std::size_t drafts, double seconds) {
  if (streams > kMostStreams) return;
  Costs& costs = costs_[streams - 1];
  if (drafts == 0) return blend(costs.seconds, seconds, 0.2);
  if (costs.seconds == 0) return;
  // The upper bound lets the surest drafts go on, which is what corrects a cost that is too high.
  const double cost = (seconds / costs.seconds - 1) / static_cast<double>(drafts);
  blend(costs.per_draft, std::clamp(cost, 0.04, 0.8), 0.2);
}

void Speculator::forget(RequestId id) {
  for (const auto& drafter : drafters_) drafter->forget(id);
}

}  // namespace anybit::llm
