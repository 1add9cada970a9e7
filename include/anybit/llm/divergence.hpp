#pragma once

#include "anybit/core/tensor.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// How far one model's predictions are from another's, summed over tokens.
struct Divergence {
  std::int64_t tokens = 0;
  /// Kullback and Leibler's, in nats.
  double sum = 0;
  /// How often both have the same likeliest token.
  std::int64_t agreed = 0;

  /// Adds the rows of two f32[tokens, vocab] of logits. Throws InvalidArgument.
  void add(const Tensor& base, const Tensor& other);
  double kl() const { return sum / static_cast<double>(tokens); }
  double top1() const { return static_cast<double>(agreed) / static_cast<double>(tokens); }
};

}  // namespace anybit::llm
#pragma GCC visibility pop
