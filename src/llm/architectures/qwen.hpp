// What Qwen's generations share.
#pragma once

#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

/// Whether a layer of a mixture has a plain feed-forward all the same.
bool is_dense_in_qwen(const Config& config, std::int64_t layer);

/// These are the parts of the hybrids, from Qwen3-Next on.
bool is_delta_net(const Decoder& d, std::int64_t layer);
/// With `is_next`, its modules are Qwen3-Next's.
ValueId gated_delta_net(Decoder& d, ValueId h, std::int64_t layer, bool is_next = false);
/// The chosen experts, and one that every token goes through, as far as its gate says.
ValueId experts_and_shared_one(Decoder& d, ValueId h, const std::string& name, bool renormalize);
/// Sets the norms' offset too.
AttentionStyle gated_attention(Decoder& d);

}  // namespace anybit::llm
