#include "llm/engine/logit_drafter.hpp"

#include "llm/logits.hpp"

namespace anybit::llm {

double& LogitDrafter::Calibration::chance_at(double probability) {
  return chances_.at(
      static_cast<std::size_t>(std::ranges::lower_bound(kBounds, probability) - kBounds.begin()));
}

void LogitDrafter::follow(const Stream& stream) {
  Record& own = records_.try_emplace(stream.id, Record{latest_}).first->second;
  // Texts change, so a drafter that does not pay is tried again after a while.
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

void LogitDrafter::propose(std::span<Stream> streams) {
  Streams active;
  try {
    for (Stream& stream : streams) {
      if (prepare(stream)) active.push_back(&stream);
    }
    for (bool is_first = true; !active.empty(); is_first = false) {
      const Stopwatch watch;
      active = draft_one(active, is_first);
      if (!is_first) blend(seconds_, watch.seconds(), 0.1);  // The first also reads new tokens.
    }
  } catch (const Error&) {  // The engine can do without drafts, but not without memory.
    for (const Stream& stream : streams) drop_state(stream.id);
  }
}

bool LogitDrafter::offer(Stream& stream, std::span<const float> logits) {
  const TokenSpan text = stream.sequence->tokens();
  if (watch_) watch_(text, text.size() - stream.sequence->length(), logits);
  const std::optional<std::int32_t> token = stream.sequence->foresee(logits);
  if (!token) return false;
  Record& own = records_.at(stream.id);
  const double probability = portable::exp(score_token(logits, *token, 0).logprob);
  own.drafted.push_back({*token, probability});
  return stream.offer(*token, own.calibration.chance_at(probability)) && stream.wants(own.usual);
}

}  // namespace anybit::llm
