// What Whisper hears of a recording.
#pragma once

#include "anybit/core/tensor.hpp"

namespace anybit::llm {

/// A frame begins every 10 ms.
inline constexpr std::int64_t kFrameSamples = 160;

/// f32[frames, bands] for samples at 16 kHz, after which silence follows. A band's value is
/// (log₁₀ of its power + 4) / 4, and at most 80 dB below the loudest.
Tensor log_mel_spectrogram(std::span<const float> samples, std::int64_t frames, std::int64_t bands);

}  // namespace anybit::llm
