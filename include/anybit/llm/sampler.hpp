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

  /// A run of the vocabulary, which one thread goes through.
  struct Part {
    std::size_t first, end;
    std::size_t best;
    /// Its candidates lie from `first` to here. The weight is that of all its tokens.
    std::size_t kept_end;
    double weight;
  };

  std::size_t find_likeliest(std::span<const float> logits);
  void weigh(std::span<const float> logits, float largest, Part& part);
  std::span<const Candidate> keep_likeliest(double total);

  SamplingOptions options_;
  std::mt19937_64 random_;
  std::vector<Part> parts_;
  std::vector<Candidate> candidates_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
