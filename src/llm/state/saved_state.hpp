// A sequence's tokens and state as bytes: what `export_state` gives, and a saved session is.
// docs/formats.md has the layout.
#pragma once

#include "llm/state/sequence_state.hpp"

namespace anybit::llm {

struct SavedState {
  /// Throws FormatError if the bytes are damaged. `name` is for messages.
  SavedState(std::span<const std::byte> bytes, std::string name);

  std::string source;
  Digest weights, key;
  std::size_t bytes_per_token;
  Tokens tokens;
  /// The pages, and then the checkpoints. It points into the bytes.
  std::span<const std::byte> state;
};

}  // namespace anybit::llm
