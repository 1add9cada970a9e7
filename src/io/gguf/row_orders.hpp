// The rows and columns that llama.cpp's converter moves. Each function is a
// `GgufArchitecture::reorder`.
#pragma once

#include "io/gguf/place.hpp"

namespace anybit::io {

/// llama.cpp rotates neighbours in a head, where transformers rotates its two halves. So Llama's Q
/// and K are stored with the halves of each head interleaved. This gives where a row of ours is.
inline std::int64_t interleaved_row(std::int64_t row, std::int64_t head_size) {
  const std::int64_t within = row % head_size;
  return row - within + within % (head_size / 2) * 2 + within / (head_size / 2);
}
void undo_interleaving(const Json& config, GgufPlaces& tensors);

/// transformers has Qwen3.5's value heads of one key head side by side. In GGUF the key heads take
/// turns.
void undo_order_of_value_heads(const Json& config, GgufPlaces& tensors);

}  // namespace anybit::io
