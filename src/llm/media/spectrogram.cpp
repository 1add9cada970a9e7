// The Fourier transform and the bands are two products, so their bits are those of every CPU.
#include "llm/media/spectrogram.hpp"

#include <numbers>

#include "anybit/backends/platform.hpp"
#include "core/portable_math.hpp"

namespace anybit::llm {
namespace {

constexpr std::int64_t kWindowSamples = 400;
constexpr std::int64_t kBins = kWindowSamples / 2 + 1;
constexpr double kHighestHertz = 8000;

/// Each bin's cosine and then its sine, under a Hann window.
Tensor fourier_basis() {
  std::array<portable::Turn, kWindowSamples> turns{};
  for (std::size_t i = 0; i < turns.size(); ++i)
    turns[i] =
        portable::cos_and_sin(2 * std::numbers::pi * static_cast<double>(i) / kWindowSamples);
  Tensor basis = Tensor::empty(DType::f32, {2 * kBins, kWindowSamples});
  for (std::size_t i = 0; float& element : basis.span<float>()) {
    const std::size_t row = i / turns.size();
    const std::size_t sample = i++ % turns.size();
    const portable::Turn& turn = turns[row / 2 * sample % turns.size()];
    element =
        static_cast<float>((1 - turns[sample].cos) / 2 * (row % 2 == 0 ? turn.cos : turn.sin));
  }
  return basis;
}

/// Triangles of equal area, evenly spaced on Slaney's mel scale. That is linear up to 15 mels at
/// 1 kHz, and then takes 27 mels for each factor of 6.4.
Tensor mel_bands(std::int64_t bands) {
  const double step = portable::log(6.4) / 27;
  const double highest = 15 + portable::log(kHighestHertz / 1000) / step;
  const auto edge = [&](std::int64_t i) {
    const double mels = highest * static_cast<double>(i) / static_cast<double>(bands + 1);
    return mels < 15 ? mels * 200 / 3 : 1000 * portable::exp(step * (mels - 15));
  };
  Tensor weights = Tensor::empty(DType::f32, {bands, kBins});
  for (std::int64_t band = 0; band < bands; ++band) {
    const auto [low, middle, high] = std::array{edge(band), edge(band + 1), edge(band + 2)};
    for (double bin = 0; float& weight : weights.slice(band, 1).span<float>()) {
      const double hertz = bin++ * kHighestHertz / (kBins - 1);
      const double height =
          std::min((hertz - low) / (middle - low), (high - hertz) / (high - middle));
      weight = static_cast<float>(std::max(height, 0.0) * 2 / (high - low));
    }
  }
  return weights;
}

Tensor times_transposed(const Tensor& x, const Tensor& weights) {
  return host_registry().run(ops::QuantizedMatmul{.shape = weights.shape()},
                             std::array{x, Tensor(), weights})[0];
}

}  // namespace

Tensor log_mel_spectrogram(std::span<const float> samples, std::int64_t frames,
                           std::int64_t bands) {
  // Frames are centred, and both ends are mirrored.
  const std::int64_t last = frames * kFrameSamples - 1;
  const Tensor windows = Tensor::empty(DType::f32, {frames, kWindowSamples});
  float* to = windows.data<float>();
  for (std::int64_t middle = 0; middle <= last; middle += kFrameSamples) {
    for (std::int64_t i = middle - kWindowSamples / 2; i < middle + kWindowSamples / 2; ++i) {
      const auto mirrored = static_cast<std::size_t>(i > last ? 2 * last - i : std::abs(i));
      *to++ = mirrored < samples.size() ? samples[mirrored] : 0;
    }
  }
  const Tensor waves = times_transposed(windows, fourier_basis());
  const Tensor powers = Tensor::empty(DType::f32, {frames, kBins});
  for (const float* wave = waves.data<float>(); float& power : powers.span<float>()) {
    power = wave[0] * wave[0] + wave[1] * wave[1];
    wave += 2;
  }
  Tensor mel = times_transposed(powers, mel_bands(bands));
  const double floor = std::max(std::ranges::max(mel.span<float>()) * 1e-8, 1e-10);
  for (float& value : mel.span<float>())
    value = static_cast<float>(
        (portable::log(std::max<double>(value, floor)) / std::numbers::ln10 + 4) / 4);
  return mel;
}

}  // namespace anybit::llm
