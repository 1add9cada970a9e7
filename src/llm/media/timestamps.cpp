#include "llm/media/timestamps.hpp"

#include "llm/logits.hpp"

namespace anybit::llm {
namespace {

/// The first segment begins within a second.
constexpr std::int32_t kLatestStart = 50;

}  // namespace

void TimestampRules::apply(std::span<const float> logits, std::span<const std::int32_t> answer,
                           std::span<std::uint32_t> allowed) const {
  const auto size = static_cast<std::int32_t>(logits.size());
  const auto forbid = [&](std::int32_t first, std::int32_t end) {
    for (auto token = static_cast<std::size_t>(first); std::cmp_less(token, end); ++token)
      allowed[token / 32] &= ~(1U << token % 32);
  };
  const auto is_time = [&](std::int32_t token) { return token >= first_timestamp; };
  for (const std::int32_t token : suppressed) forbid(token, token + 1);
  forbid(first_timestamp - 1, first_timestamp);  // It would say that there are no timestamps.
  if (answer.empty()) {
    forbid(0, first_timestamp);
    return forbid(first_timestamp + kLatestStart + 1, size);
  }
  const bool has_ended = is_time(answer.back()) && answer.size() > 1 && !is_time(answer.end()[-2]);
  if (has_ended) forbid(0, end_token);
  const std::int32_t latest = std::max(std::ranges::max(answer), first_timestamp);
  const std::int32_t next = has_ended ? latest : is_time(answer.back()) ? size : latest + 1;
  forbid(first_timestamp, next);

  float likeliest = -INFINITY;
  for (std::size_t token = 0; std::cmp_less(token, first_timestamp); ++token) {
    if (logits[token] > likeliest && (allowed[token / 32] >> token % 32 & 1) != 0)
      likeliest = logits[token];
  }
  const std::span<const float> times = logits.subspan(static_cast<std::size_t>(next));
  if (times.empty()) return;
  const float largest = std::max(likeliest, std::ranges::max(times));
  double together = 0;
  for_each_weight(times, largest, 1, [&](std::size_t /*i*/, float weight) { together += weight; });
  if (together > weight_of(likeliest, largest, 1)) forbid(0, first_timestamp);
}

}  // namespace anybit::llm
