#include "anybit/llm/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "anybit/core/parallel.hpp"
#include "core/text.hpp"
#include "llm/logits.hpp"

namespace anybit::llm {
namespace {

/// Tokens in a part. Sums are taken part by part, so they do not depend on the threads.
constexpr std::size_t kPartTokens = 2048;

constexpr auto kLikelier = [](const auto& a, const auto& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
};

template <class Items>
double total_weight(const Items& items) {
  double total = 0;
  for (const auto& item : items) total += item.weight;
  return total;
}

/// The item in which `rest` runs out, which is left with what remains for that item.
template <class Items>
const auto& item_at(const Items& items, double& rest) {
  const auto* last = &items.front();
  for (const auto& item : items) {
    if (item.weight == 0) continue;
    last = &item;
    if (rest < item.weight) break;
    rest -= item.weight;
  }
  return *last;
}

/// Not std::uniform_real_distribution, whose results differ between standard libraries.
double draw_next(std::mt19937_64& random) { return static_cast<double>(random() >> 11) * 0x1p-53; }

/// The first of the largest logits, or a NaN.
std::size_t likeliest(std::span<const float> logits) {
  constexpr std::size_t kRun = 64;
  std::size_t best = 0;
  for (std::size_t first = 0; first < logits.size(); first += kRun) {
    const std::span<const float> run = logits.subspan(first, std::min(kRun, logits.size() - first));
    // Few runs hold a new maximum or a NaN, and compilers vectorize this test for them.
    const float largest = logits[best];
    int ordinary = 0;
    for (const float logit : run) ordinary += logit <= largest ? 1 : 0;
    if (ordinary == std::ssize(run)) continue;
    for (std::size_t i = first; i < first + run.size(); ++i) {
      if (std::isnan(logits[i])) return i;
      if (logits[i] > logits[best]) best = i;
    }
  }
  return best;
}

}  // namespace

Sampler::Sampler(const SamplingOptions& options) : options_(options), random_(options.seed) {
  const auto require = [](bool holds, const char* name, auto value, const char* needs) {
    if (!holds) throw InvalidArgument(concat(name, " is ", value, ", but must be ", needs));
  };
  const auto within = [](float value, float least, float most) {
    return value >= least && value <= most;
  };
  constexpr float kLargest = std::numeric_limits<float>::max();
  const SamplingOptions& o = options;
  require(within(o.temperature, 0, kLargest), "temperature", o.temperature, "0 or more");
  require(o.top_k >= 0, "top_k", o.top_k, "0 or more");
  require(o.top_p > 0 && o.top_p <= 1, "top_p", o.top_p, "above 0 and at most 1");
  require(within(o.min_p, 0, 1), "min_p", o.min_p, "from 0 to 1");
  require(within(o.repetition_penalty, 0.01F, 100), "repetition_penalty", o.repetition_penalty,
          "from 0.01 to 100");
  require(within(o.presence_penalty, -100, 100), "presence_penalty", o.presence_penalty,
          "from -100 to 100");
  require(within(o.frequency_penalty, -100, 100), "frequency_penalty", o.frequency_penalty,
          "from -100 to 100");
  for (const auto& [token, bias] : o.logit_bias)
    require(bias <= 1e6F, "a logit_bias", bias, "at most a million");
}

std::size_t Sampler::find_likeliest(std::span<const float> logits) {
  parts_.resize((logits.size() + kPartTokens - 1) / kPartTokens);
  parallel_for(std::ssize(parts_), 4, [&](std::int64_t begin, std::int64_t end) {
    for (auto i = static_cast<std::size_t>(begin); i < static_cast<std::size_t>(end); ++i) {
      const std::size_t first = i * kPartTokens;
      const std::size_t count = std::min(kPartTokens, logits.size() - first);
      parts_[i] = {first, first + count, first + likeliest(logits.subspan(first, count))};
    }
  });
  std::size_t best = parts_.front().best;
  for (const Part& part : parts_) {
    if (std::isnan(logits[part.best])) return part.best;
    if (logits[part.best] > logits[best]) best = part.best;
  }
  return best;
}

double Sampler::least_weight() const {
  // Tokens this light add up to less than what top_p cuts off, since the likeliest alone weighs 1.
  const double cut_off = (1 - double{options_.top_p}) / static_cast<double>(vocab_size_);
  return options_.top_k > 0 ? 0 : std::max(cut_off, double{options_.min_p});
}

void Sampler::weigh(std::span<const float> logits, float largest, Part& part) {
  const auto top_k = static_cast<std::size_t>(options_.top_k);
  const double light = least_weight();
  Candidate* const kept = &candidates_[part.first];
  std::size_t count = 0;
  double total = 0;
  const auto take = [&](std::size_t i, float weight) {
    total += weight;
    if (weight > 0 && weight >= light)
      kept[count++] = {weight, static_cast<std::int32_t>(part.first + i)};
  };
  for_each_weight(logits.subspan(part.first, part.end - part.first), largest, options_.temperature,
                  take);
  if (top_k > 0 && top_k < count) {
    std::partial_sort(kept, kept + top_k, kept + count, kLikelier);
    count = top_k;
  }
  part.kept_end = part.first + count;
  part.weight = total;
}

std::span<Sampler::Candidate> Sampler::keep_likeliest(std::span<Candidate> kept,
                                                      double total) const {
  if (options_.top_k > 0 && options_.top_k < std::ssize(kept)) {
    std::ranges::partial_sort(kept, kept.begin() + options_.top_k, kLikelier);
    kept = kept.first(static_cast<std::size_t>(options_.top_k));
  }
  if (options_.top_p == 1) return kept;

  if (options_.top_k > 0) total = total_weight(kept);
  // With the true total, more tokens are too light to need sorting.
  const double light =
      std::min(total * (1 - double{options_.top_p}) / static_cast<double>(vocab_size_), 1.0);
  const auto others =
      std::ranges::partition(kept, [&](const Candidate& one) { return one.weight >= light; });
  kept = kept.first(kept.size() - others.size());
  std::ranges::sort(kept, kLikelier);
  std::size_t count = 0;
  for (double sum = 0; count < kept.size() && sum < options_.top_p * total; ++count)
    sum += kept[count].weight;
  return kept.first(count);
}

std::int32_t Sampler::draw_from(std::span<Candidate> kept, double draw) const {
  const auto too_light = [&](const Candidate& one) { return one.weight < options_.min_p; };
  kept = kept.first(kept.size() - std::ranges::remove_if(kept, too_light).size());
  return item_at(kept, draw *= total_weight(kept)).token;
}

std::int32_t Sampler::foresee(std::span<const float> logits, const SamplingContext& context,
                              std::size_t ahead) {
  std::mt19937_64 later = random_;
  later.discard(ahead);
  return choose(logits, context, draw_next(later));
}

std::int32_t Sampler::sample(std::span<const float> logits, const SamplingContext& context) {
  return choose(logits, context, draw_next(random_));
}

std::int32_t Sampler::sample(const Shortlist& shortlist,
                             FunctionRef<std::span<const float>()> logits,
                             const SamplingContext& context) {
  const double draw = draw_next(random_);
  const std::optional<std::int32_t> token = choose(shortlist, context, draw);
  return token ? *token : choose(logits(), context, draw);
}

std::int32_t Sampler::choose(std::span<const float> logits, const SamplingContext& context,
                             double draw) {
  if (logits.empty()) throw InvalidArgument("sample: there are no logits");
  vocab_size_ = logits.size();
  logits = adjust_logits(logits, options_, context, adjusted_);
  const std::size_t best = find_likeliest(logits);
  if (logits[best] == -HUGE_VALF && logits.data() == adjusted_.data())
    throw InvalidArgument("the grammar and logit_bias allow no token");
  if (!std::isfinite(logits[best])) {
    throw Error(concat("the model gave a logit of ", logits[best],
                       "; its weights are damaged, or it overflows and needs exact precision"));
  }
  if (options_.temperature == 0) return static_cast<std::int32_t>(best);

  candidates_.resize(logits.size());
  parallel_for(std::ssize(parts_), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i)
      weigh(logits, logits[best], parts_[static_cast<std::size_t>(i)]);
  });

  if (keeps_all()) {
    const Part& part = item_at(parts_, draw *= total_weight(parts_));
    return item_at(std::span(candidates_).subspan(part.first, part.kept_end - part.first), draw)
        .token;
  }
  std::size_t count = 0;
  for (const Part& part : parts_) {
    for (std::size_t i = part.first; i < part.kept_end; ++i) candidates_[count++] = candidates_[i];
  }
  return draw_from(keep_likeliest({candidates_.data(), count}, total_weight(parts_)), draw);
}

/// In the order of their tokens, with logits for weights.
std::span<Sampler::Candidate> Sampler::adjusted_candidates(const Shortlist& list,
                                                           const SamplingContext& context) {
  sparse_.resize(vocab_size_, -HUGE_VALF);
  const auto place_of = [&](std::size_t i) { return static_cast<std::size_t>(list.tokens[i]); };
  for (std::size_t i = 0; i < list.tokens.size(); ++i) sparse_.at(place_of(i)) = list.logits[i];
  const std::span<const float> adjusted = adjust_logits(sparse_, options_, context, adjusted_);
  candidates_.resize(std::max(candidates_.size(), list.tokens.size()));
  for (std::size_t i = 0; i < list.tokens.size(); ++i) {
    candidates_[i] = {adjusted[place_of(i)], list.tokens[i]};
    sparse_[place_of(i)] = -HUGE_VALF;
  }
  const std::span<Candidate> listed(candidates_.data(), list.tokens.size());
  std::ranges::sort(listed, {}, &Candidate::token);
  return listed;
}

// It takes the steps of the other `choose` on the listed tokens alone, and gives the token only if
// no weights that the others might have could change it.
std::optional<std::int32_t> Sampler::choose(const Shortlist& list, const SamplingContext& context,
                                            double draw) {
  const SamplingOptions& o = options_;
  const bool may_raise =
      o.repetition_penalty < 1 || o.presence_penalty < 0 || o.frequency_penalty < 0 ||
      std::ranges::any_of(o.logit_bias, [](const auto& bias) { return bias.second > 0; });
  if (may_raise || std::ranges::max(list.logits) == HUGE_VALF) return std::nullopt;
  vocab_size_ = list.vocab_size;
  const std::size_t in_part = list.logits.size() / list.rest.size();
  const auto last_of = [&](std::size_t part) { return list.logits[(part + 1) * in_part - 1]; };
  float ceiling = -HUGE_VALF;
  for (std::size_t part = 0; part < list.rest.size(); ++part)
    ceiling = std::max(ceiling, last_of(part));

  std::span<Candidate> listed = adjusted_candidates(list, context);
  const Candidate best = *std::ranges::min_element(listed, kLikelier);
  const auto largest = static_cast<float>(best.weight);
  if (largest <= ceiling) return std::nullopt;
  if (o.temperature == 0) return best.token;

  // What one of the others weighs at most, and all of them together. The margins are for rounding.
  const double heaviest = 1.001 * weight_of(ceiling, largest, o.temperature) + 1e-37;
  double others = 1e-9 * static_cast<double>(listed.size());
  for (std::size_t part = 0; part < list.rest.size(); ++part) {
    const double count = o.temperature <= 1 ? list.rest[part]
                                            : static_cast<double>(vocab_size_) /
                                                  static_cast<double>(list.rest.size());
    others += 1.001 * count * weight_of(last_of(part), largest, o.temperature);
  }
  for (Candidate& one : listed)
    one.weight = weight_of(static_cast<float>(one.weight), largest, o.temperature);
  const double total = (1 - 1e-9) * total_weight(listed);
  const auto is_out = [light = least_weight()](const Candidate& one) {
    return one.weight == 0 || one.weight < light;
  };
  listed = listed.first(listed.size() - std::ranges::remove_if(listed, is_out).size());

  if (keeps_all()) {
    // The others may all come before the token, or all after it.
    double earliest = draw * total - (1 - draw) * others - 1e-9;
    double latest = draw * (total + others) + 1e-9;
    if (earliest < 0 || latest >= total) return std::nullopt;
    const std::int32_t token = item_at(listed, earliest).token;
    return token == item_at(listed, latest).token ? std::optional(token) : std::nullopt;
  }
  if (o.top_k > 0) {
    if (std::ssize(listed) <= o.top_k) return std::nullopt;
    const std::span<Candidate> kept = keep_likeliest(listed, 0);
    // keep_likeliest has moved the k likeliest to the front.
    const auto first_k = listed.first(static_cast<std::size_t>(o.top_k));
    if (std::ranges::min(first_k, {}, &Candidate::weight).weight <= heaviest) return std::nullopt;
    return draw_from(kept, draw);
  }
  const std::span<Candidate> kept = keep_likeliest(listed, total + others);
  const bool ends_in_list = o.top_p < 1 && kept.back().weight > heaviest &&
                            total_weight(kept) >= o.top_p * (total + others);
  if ((!ends_in_list && heaviest >= least_weight()) ||
      keep_likeliest(kept, total).size() != kept.size())
    return std::nullopt;
  return draw_from(kept, draw);
}

}  // namespace anybit::llm
