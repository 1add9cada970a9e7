#include "llm/rope.hpp"

#include <algorithm>
#include <numbers>

#include "core/portable_math.hpp"

namespace anybit::llm {
namespace {

float float_log(float x) { return static_cast<float>(portable::log(x)); }

io::Json either(const io::Json& first, const io::Json& second) { return first ? first : second; }

io::Json type_of(const io::Json& own) { return either(own["rope_type"], own["type"]); }

void look_up_the_rest(RopeSettings& s, const Config& config, const char* theta_key) {
  s.theta = either(s.own["rope_theta"], config[theta_key]);
  s.rotated_share = either(s.own["partial_rotary_factor"], config["partial_rotary_factor"]);
  // Unlike the others, this one counts first if it is outside.
  const char* key = "original_max_position_embeddings";
  s.trained_context =
      config.has(key) ? either(config[key], s.own[key]) : either(s.own[key], config[key]);
  s.type = type_of(s.own).string("default");
  for (char& c : s.type) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  s.context = config.size("max_position_embeddings");
}

float trained_context(const RopeSettings& s) { return positive(s.trained_context, s.context); }

/// How many times longer the context is than in training.
float extension(const RopeSettings& s) {
  return positive(s.own["factor"], static_cast<float>(s.context) / trained_context(s));
}

void divide_each(Rope& rope, const io::Json& list) {
  const std::vector<io::Json> divisors = list.items();
  if (divisors.size() != rope.frequencies.size())
    list.reject(concat(rope.frequencies.size(), " numbers"));
  for (std::size_t i = 0; i < divisors.size(); ++i) rope.frequencies[i] /= positive(divisors[i]);
}

void keep_all_waves(const RopeSettings& /*settings*/, Rope& /*rope*/) {}

void stretch_all_waves(const RopeSettings& s, Rope& rope) {
  for (float& frequency : rope.frequencies) frequency /= positive(s.own["factor"]);
}

/// Llama 3 slows the waves that are long beside the training context by `factor`, keeps the short
/// ones, and blends in between.
void stretch_long_waves(const RopeSettings& s, Rope& rope) {
  const float low = positive(s.own["low_freq_factor"]);
  const float high = positive(s.own["high_freq_factor"]);
  for (float& frequency : rope.frequencies) {
    const float turns = trained_context(s) * frequency / (2 * std::numbers::pi_v<float>);
    if (turns >= high) continue;
    const float kept = turns <= low ? 0 : (turns - low) / (high - low);
    frequency = (1 - kept) * frequency / positive(s.own["factor"]) + kept * frequency;
  }
}

/// YaRN (Peng et al., 2023) does the same, but blends by the pair's number, and sharpens attention.
void yarn(const RopeSettings& s, Rope& rope) {
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](const char* key, double usual) {
    const double turns = s.own[key].number(0) == 0 ? usual : positive(s.own[key]);
    return pairs * portable::log(trained_context(s) / (2 * std::numbers::pi * turns)) /
           float_log(positive(s.theta, 10000));
  };
  const bool truncates = s.own["truncate"].boolean(true);
  const double fast = pair_that_turns("beta_fast", 32);
  const double slow = pair_that_turns("beta_slow", 1);
  const double low = std::max(truncates ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncates ? std::ceil(slow) : slow, 2 * pairs - 1);
  const float factor = extension(s);
  for (double pair = 0; float& frequency : rope.frequencies) {
    const double along = (pair++ - low) / (high == low ? 0.001 : high - low);
    const auto slowed = static_cast<float>(std::clamp(along, 0.0, 1.0));
    frequency = slowed * frequency / factor + (1 - slowed) * frequency;
  }

  const auto gain = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * float_log(factor) + 1;
  };
  const double above = s.own["mscale"].number(0);
  const double below = s.own["mscale_all_dim"].number(0);
  rope.gain = positive(s.own["attention_factor"],
                       above != 0 && below != 0 ? gain(above) / gain(below) : gain(1));
}

/// LongRoPE (Ding et al., 2024) has searched for each pair's factor.
void longrope(const RopeSettings& s, Rope& rope) {
  divide_each(rope, s.own[s.long_context ? "long_factor" : "short_factor"]);
  const auto usual_gain = [&] {
    return std::sqrt(1 + float_log(std::max(extension(s), 1.0F)) / float_log(trained_context(s)));
  };
  const io::Json stated = s.own["attention_factor"];
  rope.gain = stated ? positive(stated) : usual_gain();
}

/// The waves are those of a whole head, and only the fastest turn.
void proportional(const RopeSettings& s, Rope& rope) {
  const double turning =
      std::floor(s.rotated_share.number(1) * static_cast<double>(rope.frequencies.size()));
  for (double pair = 0; float& frequency : rope.frequencies)
    frequency = pair++ < turning ? frequency / positive(s.own["factor"], 1) : 0;
}

struct RopeKind {
  std::string_view name;
  void (*adjust)(const RopeSettings&, Rope&);
};
constexpr auto kRopeKinds = std::to_array<RopeKind>({{"default", keep_all_waves},
                                                     {"linear", stretch_all_waves},
                                                     {"llama3", stretch_long_waves},
                                                     {"yarn", yarn},
                                                     {"longrope", longrope},
                                                     {"proportional", proportional}});

const RopeKind& kind_of(const RopeSettings& s) {
  std::vector<std::string_view> supported;
  for (const RopeKind& kind : kRopeKinds) {
    if (kind.name == s.type) return kind;
    supported.push_back(kind.name);
  }
  throw Unsupported(
      concat(type_of(s.own).describe(), ", but the supported kinds are: ", join(supported)));
}

std::int64_t count_turned(const RopeSettings& s, std::int64_t head_size) {
  const double share = s.rotated_share.number(1);
  if (share == 1 || s.type == "proportional") return head_size;
  if (!s.may_be_partial)
    throw Unsupported(concat(s.rotated_share.describe(), ", but only 1 is supported"));
  const auto count =
      static_cast<std::int64_t>(static_cast<double>(head_size) * std::clamp(share, 0.0, 2.0));
  if (count == 0 || count > head_size || count % 2 != 0)
    s.rotated_share.reject(concat("an even share of a head's ", head_size, " elements"));
  return count;
}

}  // namespace

RopeSettings::RopeSettings(const Config& config)
    : own(config["rope_scaling"].is_set() ? config["rope_scaling"] : config["rope_parameters"]) {
  look_up_the_rest(*this, config, "rope_theta");
}

RopeSettings::RopeSettings(const Config& config, bool sliding)
    : own(config["rope_parameters"][sliding ? "sliding_attention" : "full_attention"]) {
  const io::Json stated_theta = own["rope_theta"];
  if (!sliding && config["rope_scaling"].is_set()) own = config["rope_scaling"];
  look_up_the_rest(*this, config, sliding ? "rope_local_base_freq" : "rope_theta");
  if (!own["rope_theta"] && stated_theta) theta = stated_theta;
}

std::int64_t RopeSettings::scaled_context() const {
  if (type != "linear") return context;
  const double scaled = static_cast<double>(context) * positive(own["factor"]);
  return std::max(context, static_cast<std::int64_t>(std::min(scaled, 0x1p24)));
}

Rope read_rope(const RopeSettings& settings, std::int64_t head_size) {
  const std::int64_t turned = count_turned(settings, head_size);
  const RopeKind& kind = kind_of(settings);
  // In float32, as in training: at position 100,000 the last bit of a frequency is visible.
  const float theta = positive(settings.theta, 10000);
  Rope rope;
  for (std::int64_t i = 0; i < turned; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(turned);
    rope.frequencies.push_back(1 / static_cast<float>(portable::pow(theta, exponent)));
  }
  kind.adjust(settings, rope);
  // A GGUF file may have a number to divide each by.
  if (settings.own["rope_freqs"].is_set()) divide_each(rope, settings.own["rope_freqs"]);
  return rope;
}

}  // namespace anybit::llm
