#include "anybit/llm/sampler.hpp"

#include <algorithm>
#include <cmath>

#include "core/text.hpp"

namespace anybit::llm {
namespace {

/// The first of the largest logits.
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
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    throw InvalidArgument(
        concat("temperature is ", options.temperature, ", but must be 0 or more"));
  }
  if (options.top_k < 0)
    throw InvalidArgument(concat("top_k is ", options.top_k, ", but must be 0 or more"));
  if (std::isnan(options.top_p) || options.top_p <= 0 || options.top_p > 1) {
    throw InvalidArgument(
        concat("top_p is ", options.top_p, ", but must be above 0 and at most 1"));
  }
}

double Sampler::total_weight() const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

void Sampler::keep_likeliest() {
  const auto likelier = [](const Candidate& a, const Candidate& b) {
    return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
  };
  if (options_.top_k > 0 && options_.top_k < std::ssize(candidates_)) {
    std::partial_sort(candidates_.begin(), candidates_.begin() + options_.top_k, candidates_.end(),
                      likelier);
    candidates_.resize(static_cast<std::size_t>(options_.top_k));
  }
  if (options_.top_p == 1) return;

  // Tokens this light add up to less than what is cut off anyway, so they need no sorting.
  const double total = total_weight();
  const double light =
      total * (1 - double{options_.top_p}) / static_cast<double>(candidates_.size());
  std::erase_if(candidates_, [&](const Candidate& candidate) {
    return candidate.weight < std::min(light, 1.0);
  });
  std::sort(candidates_.begin(), candidates_.end(), likelier);
  std::size_t kept = 0;
  for (double sum = 0; kept < candidates_.size() && sum < options_.top_p * total; ++kept) {
    sum += candidates_[kept].weight;
  }
  candidates_.resize(kept);
}

std::int32_t Sampler::sample(std::span<const float> logits) {
  if (logits.empty()) throw InvalidArgument("sample: there are no logits");
  const std::size_t best = likeliest(logits);
  if (!std::isfinite(logits[best])) {
    throw Error(concat("the model gave a logit of ", logits[best],
                       "; its weights are damaged, or it overflows and needs exact precision"));
  }
  if (options_.temperature == 0) return static_cast<std::int32_t>(best);

  candidates_.clear();
  for (std::size_t i = 0; i < logits.size(); ++i) {
    const float weight = std::exp((logits[i] - logits[best]) / options_.temperature);
    if (weight > 0) candidates_.push_back({weight, static_cast<std::int32_t>(i)});
  }
  keep_likeliest();

  // Not std::uniform_real_distribution, whose results differ between standard libraries.
  double rest = static_cast<double>(random_() >> 11) * 0x1p-53 * total_weight();
  for (const Candidate& candidate : candidates_) {
    rest -= candidate.weight;
    if (rest < 0) return candidate.token;
  }
  return candidates_.back().token;
}

}  // namespace anybit::llm
