#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#pragma GCC visibility push(default)
namespace anybit::llm {

/// Applied in this order, as in `transformers`.
struct SamplingOptions {
  /// 0 always takes the likeliest token.
  float temperature = 0;
  /// Keeps the k likeliest tokens; 0 keeps all.
  std::int64_t top_k = 0;
  /// Keeps the fewest likeliest tokens whose probabilities add up to p.
  float top_p = 1;
  std::uint64_t seed = 0;
};

/// Picks tokens from logits. The same seed and logits give the same tokens.
class Sampler {
 public:
  /// Throws InvalidArgument.
  explicit Sampler(const SamplingOptions& options);

  /// Throws Error if a logit is NaN or +infinity.
  std::int32_t sample(std::span<const float> logits);

 private:
  struct Candidate {
    double weight;
    std::int32_t token;
  };

  void keep_likeliest();
  double total_weight() const;

  SamplingOptions options_;
  std::mt19937_64 random_;
  std::vector<Candidate> candidates_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
