// Rotary position embeddings, as a config describes them.
#pragma once

#include <vector>

#include "llm/config.hpp"

namespace anybit::llm {

/// The settings, from a config of `transformers` 4 (rope_theta, rope_scaling) or 5
/// (rope_parameters).
struct RopeSettings {
  explicit RopeSettings(const Config& config);
  /// For a model that has one set for "full_attention" and another for "sliding_attention".
  RopeSettings(const Config& config, bool sliding);

  io::Json own;
  /// Each is looked for in `own`, and beside it.
  io::Json theta, rotated_share, trained_context;
  /// Such as "yarn", in lower case.
  std::string type;
  /// The model's context length.
  std::int64_t context;
  /// The architecture can turn just the first elements of a head.
  bool may_be_partial = false;
  /// Which of `longrope`'s two sets of factors is taken.
  bool long_context = false;

  /// The context, times the factor of a linear scaling. Most configs state one that includes the
  /// factor, so this is not the model's. But release 0.1 took it to be, and its saved sessions may
  /// be that long.
  std::int64_t scaled_context() const;
};

struct Rope {
  /// Radians per position, for each pair of the elements that are turned.
  std::vector<float> frequencies;
  /// Multiplies those elements.
  float gain = 1;
};

/// Throws Unsupported for a kind that we lack.
Rope read_rope(const RopeSettings& settings, std::int64_t head_size);

}  // namespace anybit::llm
