#include "llm/engine/speculator.hpp"

#include <algorithm>

namespace anybit::llm {

Speculator::Speculator(const SpeculationOptions& options, const Model& model)
    : back_off_(options.back_off) {
  for (const Plan::Step& step : model.plan()->steps()) {
    if (step.backend->capabilities().batch_dependent) return;
  }
  if (options.ngrams) drafters_.push_back(make_ngram_drafter());
  if (options.draft)
    drafters_.push_back(make_model_drafter(options.draft, model.info().vocab_size));
}

std::size_t Speculator::worth(double cost, std::size_t most,
                              FunctionRef<double(std::size_t)> chance) const {
  if (!back_off_) return std::min<std::size_t>(most, 3);
  double reached = 1;
  double tokens = 1;
  for (std::size_t count = 0; count < most; ++count) {
    reached *= chance(count);
    if (reached / cost < tokens / (1 + cost * static_cast<double>(count))) return count;
    tokens += reached;
  }
  return most;
}

void Speculator::draft(std::span<const Stream> streams) {
  if (streams.empty() || drafters_.empty()) return;
  const Costs& costs = costs_[std::min(streams.size(), kMostStreams) - 1];
  if (back_off_ && (streams.size() > kMostStreams || costs.seconds == 0)) return;
  const std::size_t share = std::max<std::size_t>(kMostDrafts / streams.size(), 1);

  std::map<Drafter*, std::vector<Stream>> chosen;
  for (Stream stream : streams) {
    stream.sequence->drop_drafts();
    for (const auto& drafter : drafters_) drafter->follow(stream);
    Drafter& best = **std::ranges::max_element(
        drafters_, {}, [&](const auto& drafter) { return drafter->chance(stream.id, 0); });
    if (best.chance(stream.id, 0) == 0) continue;
    // A step gives a token to each stream, and a draft token is for one.
    const double cost = costs.per_draft * static_cast<double>(streams.size()) +
                        (costs.seconds > 0 ? best.seconds() / costs.seconds : 0);
    stream.wanted = worth(cost, std::min(stream.sequence->room_for_drafts(), share),
                          [&](std::size_t index) { return best.chance(stream.id, index); });
    if (stream.wanted > 0) chosen[&best].push_back(stream);
  }
  for (const auto& [drafter, own] : chosen) drafter->propose(own);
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
