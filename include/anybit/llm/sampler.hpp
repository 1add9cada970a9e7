#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "anybit/core/function_ref.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// The bias and the penalties come first. Then, as in `transformers`: the temperature, top_k, top_p
/// and min_p.
struct SamplingOptions {
  /// 0 always takes the likeliest token.
  float temperature = 0;
  /// Keeps the k likeliest tokens; 0 keeps all.
  std::int64_t top_k = 0;
  /// Keeps the fewest likeliest tokens whose probabilities add up to p.
  float top_p = 1;
  std::uint64_t seed = 0;
  /// Keeps the tokens that are at least this share as likely as the likeliest.
  float min_p = 0;
  /// Divides the positive logits of the tokens in the prompt and the answer, and multiplies their
  /// negative ones.
  float repetition_penalty = 1;
  /// Taken from the logit of a token in the answer: once, and once for each time that it is there.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  /// By token, what is added to its logit. Minus infinity forbids it.
  std::map<std::int32_t, float> logit_bias = {};
};

/// What a choice depends on besides the logits.
struct SamplingContext {
  std::span<const std::int32_t> prompt = {};
  std::span<const std::int32_t> answer = {};
  /// Bit i % 32 of word i / 32 allows token i. If it is empty, all are allowed.
  std::span<const std::uint32_t> allowed = {};
};

/// What the op `shortlist` gives for one row of logits. Not API.
struct Shortlist {
  std::span<const float> logits;
  std::span<const std::int32_t> tokens;
  std::span<const float> rest;
  std::size_t vocab_size;
};

/// Picks tokens from logits. The same seed and logits give the same tokens.
class Sampler {
 public:
  /// Throws InvalidArgument.
  explicit Sampler(const SamplingOptions& options);

  /// Throws Error if a logit is NaN or +infinity, or no token is allowed.
  std::int32_t sample(std::span<const float> logits, const SamplingContext& context = {});
  /// Gives the very token that `sample(logits(), context)` would, but calls `logits` only if the
  /// shortlist leaves any doubt about it. Not API.
  std::int32_t sample(const Shortlist& shortlist, FunctionRef<std::span<const float>()> logits,
                      const SamplingContext& context = {});
  /// What `sample` would give for these logits after `ahead` more tokens, with that token's random
  /// number. No later token is changed by it. Not API.
  std::int32_t foresee(std::span<const float> logits, const SamplingContext& context,
                       std::size_t ahead);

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

  /// `draw` is the token's random number, from 0 to 1.
  std::int32_t choose(std::span<const float> logits, const SamplingContext& context, double draw);
  std::optional<std::int32_t> choose(const Shortlist& list, const SamplingContext& context,
                                     double draw);
  std::span<Candidate> adjusted_candidates(const Shortlist& list, const SamplingContext& context);
  /// Lighter tokens cannot be chosen.
  double least_weight() const;
  bool keeps_all() const {
    return options_.top_k == 0 && options_.top_p == 1 && options_.min_p == 0;
  }
  std::size_t find_likeliest(std::span<const float> logits);
  void weigh(std::span<const float> logits, float largest, Part& part);
  std::span<Candidate> keep_likeliest(std::span<Candidate> kept, double total) const;
  std::int32_t draw_from(std::span<Candidate> kept, double draw) const;

  SamplingOptions options_;
  std::mt19937_64 random_;
  std::size_t vocab_size_ = 0;
  std::vector<float> adjusted_;
  /// A shortlist as a whole row. Between calls it is all minus infinity.
  std::vector<float> sparse_;
  std::vector<Part> parts_;
  std::vector<Candidate> candidates_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
