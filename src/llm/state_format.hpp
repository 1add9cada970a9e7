// A sequence's tokens, keys and values as bytes: what `export_state` gives, and a saved session is.
// docs/formats.md has the layout.
#pragma once

#include <cstdint>
#include <vector>

#include "anybit/llm/kv_cache.hpp"

namespace anybit::llm {

std::vector<std::uint8_t> write_state(const Model& model, std::span<const std::int32_t> tokens,
                                      const KvCache& cache, std::span<const std::byte> trail = {});

struct State {
  Tokens tokens;
  /// Nothing if they were computed in another way, such as with another precision or instruction
  /// set.
  std::optional<KvCache> cache;
  /// With a cache, what `Trail::save` gave. It points into the bytes.
  std::span<const std::byte> trail;
};

/// Throws FormatError if the bytes are damaged, and InvalidArgument if they are of other weights.
/// `source` names them in the message.
State read_state(const Model& model, std::span<const std::byte> bytes, const std::string& source);

}  // namespace anybit::llm
