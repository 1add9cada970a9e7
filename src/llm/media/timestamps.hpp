// Whisper writes segments, each between two timestamps that do not go back:
//
//   <0.00> Hello there. <1.80><2.10> Good morning. <3.50> end
#pragma once

#include "anybit/llm/model.hpp"

namespace anybit::llm {

struct TimestampRules {
  /// Text tokens come before the end token, then special ones, and last the timestamps.
  std::int32_t end_token, first_timestamp;
  Tokens suppressed;

  /// Clears the bits of the tokens that may not follow `answer`. If the timestamps together are
  /// likelier than any other token, one of them must.
  void apply(std::span<const float> logits, std::span<const std::int32_t> answer,
             std::span<std::uint32_t> allowed) const;
};

}  // namespace anybit::llm
