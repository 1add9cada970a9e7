#include "llm/rope_frequencies.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/text.hpp"

namespace anybit::llm {
namespace {

float positive(const io::Json& value, std::optional<double> fallback = {}) {
  const auto number = static_cast<float>(value.number(fallback));
  if (number <= 0 || std::isinf(number)) value.reject("positive");
  return number;
}

/// Llama 3 slows the waves that are long beside the training context by `factor`, keeps the short
/// ones, and blends in between.
float stretch_long_waves(float frequency, const io::Json& rope) {
  const float low = positive(rope["low_freq_factor"]);
  const float high = positive(rope["high_freq_factor"]);
  const float turns = positive(rope["original_max_position_embeddings"]) * frequency /
                      (2 * std::numbers::pi_v<float>);
  if (turns >= high) return frequency;
  const float kept = turns <= low ? 0 : (turns - low) / (high - low);
  return (1 - kept) * frequency / positive(rope["factor"]) + kept * frequency;
}

}  // namespace

Tensor rope_frequencies(const io::Json& config, std::int64_t head_size) {
  const io::Json rope = config["rope_scaling"] ? config["rope_scaling"] : config["rope_parameters"];
  const auto setting = [&](const char* key) { return rope[key] ? rope[key] : config[key]; };
  if (const io::Json share = setting("partial_rotary_factor"); share.number(1) != 1) {
    throw Unsupported(concat(share.describe(), ", but only 1 is supported"));
  }
  const io::Json type = rope["rope_type"] ? rope["rope_type"] : rope["type"];
  const auto is = [name = type.string("default")](std::string_view known) {
    return equal_ignoring_case(name, known);
  };
  if (!is("default") && !is("linear") && !is("llama3")) {
    throw Unsupported(
        concat(type.describe(), ", but the supported kinds are: default, linear, llama3"));
  }

  // In float32, as in training: at position 100,000 the last bit of a frequency is visible.
  const float theta = positive(setting("rope_theta"), 10000);
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < head_size; i += 2) {
    float frequency = 1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(head_size));
    if (is("linear")) frequency /= positive(rope["factor"]);
    if (is("llama3")) frequency = stretch_long_waves(frequency, rope);
    frequencies.push_back(frequency);
  }
  return Tensor::from(frequencies);
}

}  // namespace anybit::llm
