// The decoder of Llama and its descendants, and the ways in which they differ.
#pragma once

#include "llm/model_builder.hpp"

namespace anybit::llm {

struct DecoderStyle {
  /// For a config that leaves these keys out. Null is the same as 0: it follows from the heads.
  std::int64_t default_context;
  std::int64_t default_kv_heads = 0;
  std::int64_t default_head_size = 0;

  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// Each head's query and key is normalized before it is rotated.
  bool qk_norm = false;
  /// The positions that a sliding layer sees; 0 if there is no window.
  std::int64_t window = 0;
  /// The layers from this one on slide, unless the config has `layer_types`.
  std::int64_t first_sliding_layer = 0;
};

void build_decoder(ModelBuilder& b, const DecoderStyle& style);

/// `sliding_window`: 4096 if it is left out, and 0 if it is null.
std::int64_t sliding_window(const Config& config);

}  // namespace anybit::llm
