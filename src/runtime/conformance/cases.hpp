// What a conformance case is, and the makings of one.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "anybit/runtime/backend.hpp"

namespace anybit::conformance {

using Tensors = std::span<const Tensor>;

/// How far element `index` of result `result` may be from the reference's, beyond one rounding to
/// its dtype. The results are the outputs, followed by the inputs that the op updates.
using Slack = std::function<double(std::size_t result, std::int64_t index, double expected)>;

/// Ends a case. Not an anybit::Error, which is what a backend may throw.
struct Failure {
  std::string reason;
};

struct Case {
  ops::Op op;
  std::vector<Tensor> inputs;
  /// If null, results must be equal, with no rounding allowed.
  Slack slack;
};

/// Relative errors of float arithmetic are multiples of this.
inline constexpr double kEpsilon = 0x1p-24;
inline constexpr double kProductError = 8 * kEpsilon;
inline constexpr std::array kFloatTypes{DType::f32, DType::f16, DType::bf16};

/// absolute + relative · |expected|
inline Slack within(double relative, double absolute = 0) {
  return [=](std::size_t, std::int64_t, double expected) {
    return absolute + relative * std::fabs(expected);
  };
}

/// Makes inputs and collects cases.
class Cases {
 public:
  Cases(const Backend& reference, std::uint64_t seed) : reference_(reference), random_(seed) {}

  void add(Case next) { cases_.push_back(std::move(next)); }
  const std::vector<Case>& all() const { return cases_; }

  /// Roughly normal, with this standard deviation.
  Tensor normal(DType dtype, const Shape& shape, double deviation = 1);
  /// Whole numbers from `least` to `most`.
  Tensor uniform(DType dtype, const Shape& shape, std::int64_t least, std::int64_t most);
  static Tensor values(DType dtype, const std::vector<double>& elements);
  /// One of the choices. Varying several settings at random covers more than a grid of that size.
  auto pick(const auto& choices) { return choices[random_() % choices.size()]; }
  bool coin() { return random_() % 2 == 0; }

  /// Runs an op on the reference, to make inputs or tolerances with.
  std::vector<Tensor> compute(const ops::Op& op, const std::vector<Tensor>& inputs) const;

 private:
  const Backend& reference_;
  std::mt19937_64 random_;
  std::vector<Case> cases_;
};

inline constexpr std::array<std::int64_t, 8> kBlocksizes{32, 64, 128, 256, 512, 1024, 2048, 4096};

/// Six rows of 64: zero, tiny, huge, with a NaN, with an infinity, and ordinary.
Tensor hard_blocks(Cases& cases, DType dtype);

/// The tolerance of x · weightᵀ, from the sizes of the terms: docs/ops.md states it.
Slack product_slack(const Tensor& x, const Tensor& weight, Precision precision,
                    double error_per_term = kProductError);

struct ProductShape {
  std::int64_t rows, width, depth;
};
/// Empty, single, odd, and just past every tile size that a kernel is likely to have.
inline constexpr std::array<ProductShape, 15> kProductShapes{{{0, 5, 64},
                                                              {3, 0, 64},
                                                              {2, 3, 0},
                                                              {1, 1, 1},
                                                              {1, 1, 64},
                                                              {1, 67, 320},
                                                              {2, 64, 128},
                                                              {3, 33, 65},
                                                              {5, 17, 127},
                                                              {7, 129, 192},
                                                              {11, 7, 30},
                                                              {4, 5, 4160},
                                                              {131, 35, 64},
                                                              {517, 3, 128},
                                                              {1, 70, 100}}};

void add_elementwise_cases(Cases& cases);
void add_normalization_cases(Cases& cases);
void add_dense_cases(Cases& cases);
void add_attention_cases(Cases& cases);
void add_four_bit_cases(Cases& cases);
void add_blockwise_cases(Cases& cases);
void add_int8_cases(Cases& cases);
void add_optimizer_cases(Cases& cases);
void add_scatter_cases(Cases& cases);
void add_product_cases(Cases& cases);
void add_recurrent_cases(Cases& cases);
void add_training_cases(Cases& cases);
void add_shortlist_cases(Cases& cases);
/// With a rotation, and at a precision that allows f16.
void add_fused_attention_cases(Cases& cases);

}  // namespace anybit::conformance
