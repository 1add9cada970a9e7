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
float stretch_long_waves(float frequency, const io::Json& rope, float trained_context) {
  const float low = positive(rope["low_freq_factor"]);
  const float high = positive(rope["high_freq_factor"]);
  const float turns = trained_context * frequency / (2 * std::numbers::pi_v<float>);
  if (turns >= high) return frequency;
  const float kept = turns <= low ? 0 : (turns - low) / (high - low);
  return (1 - kept) * frequency / positive(rope["factor"]) + kept * frequency;
}

io::Json rope_settings(const io::Json& config) {
  return config["rope_scaling"].is_set() ? config["rope_scaling"] : config["rope_parameters"];
}

io::Json type_of(const io::Json& rope) {
  return rope["rope_type"] ? rope["rope_type"] : rope["type"];
}

}  // namespace

std::int64_t scaled_context(const io::Json& config, std::int64_t stated) {
  const io::Json rope = rope_settings(config);
  if (!equal_ignoring_case(type_of(rope).string("default"), "linear")) return stated;
  const double scaled = static_cast<double>(stated) * positive(rope["factor"]);
  return std::max(stated, static_cast<std::int64_t>(std::min(scaled, 0x1p24)));
}

Tensor rope_frequencies(const io::Json& config, std::int64_t head_size, std::int64_t context) {
  const io::Json rope = rope_settings(config);
  const auto setting = [&](const char* key) { return rope[key] ? rope[key] : config[key]; };
  if (const io::Json share = setting("partial_rotary_factor"); share.number(1) != 1) {
    throw Unsupported(concat(share.describe(), ", but only 1 is supported"));
  }
  const io::Json type = type_of(rope);
  const auto is = [name = type.string("default")](std::string_view known) {
    return equal_ignoring_case(name, known);
  };
  if (!is("default") && !is("linear") && !is("llama3")) {
    throw Unsupported(
        concat(type.describe(), ", but the supported kinds are: default, linear, llama3"));
  }

  // Unlike the others, this one counts first if it is outside.
  const char* key = "original_max_position_embeddings";
  const io::Json trained = config[key] ? config[key] : rope[key];

  // In float32, as in training: at position 100,000 the last bit of a frequency is visible.
  const float theta = positive(setting("rope_theta"), 10000);
  // A GGUF file may have a number to divide each by.
  const std::vector<io::Json> divisors = rope["rope_freqs"].items();
  if (!divisors.empty() && std::ssize(divisors) != head_size / 2)
    rope["rope_freqs"].reject(concat(head_size / 2, " numbers"));
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < head_size; i += 2) {
    float frequency = 1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(head_size));
    if (is("linear")) frequency /= positive(rope["factor"]);
    if (is("llama3")) frequency = stretch_long_waves(frequency, rope, positive(trained, context));
    if (!divisors.empty()) frequency /= positive(divisors[frequencies.size()]);
    frequencies.push_back(frequency);
  }
  return Tensor::from(frequencies);
}

}  // namespace anybit::llm
