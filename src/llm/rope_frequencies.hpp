#pragma once

#include <cstdint>

#include "anybit/core/tensor.hpp"
#include "io/json.hpp"

namespace anybit::llm {

/// The frequencies for `ops::RopeTable`, f32[head_size / 2], from a config of `transformers` 4
/// (rope_theta, rope_scaling) or 5 (rope_parameters). Throws Unsupported for a scaling that we
/// lack.
Tensor rope_frequencies(const io::Json& config, std::int64_t head_size, std::int64_t context);

/// The stated context, times the factor of a linear scaling. Most configs state one that includes
/// the factor, so this is not the model's. But release 0.1 took it to be, and its saved sessions
/// may be that long.
std::int64_t scaled_context(const io::Json& config, std::int64_t stated);

}  // namespace anybit::llm
