// What the recurrent layers and their gradients share: one row of one head.
#if defined(ANYBIT_CPU_FLOATS_RECURRENT_STEP_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_FLOATS_RECURRENT_STEP_INL
#undef ANYBIT_CPU_FLOATS_RECURRENT_STEP_INL
#else
#define ANYBIT_CPU_FLOATS_RECURRENT_STEP_INL
#endif

#include <cmath>

#include "anybit/ops/recurrent.hpp"
#include "backends/cpu/simd/vectors-inl.hpp"
#include "core/portable_math.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// One row for one head, in the words of the delta rule. A selective scan is the same with B for
/// the key, C for the query and x for the value, but does not correct what the key recalls.
struct Step {
  std::int64_t key_size, value_size;
  const float *q, *k, *v;
  /// What q and k are multiplied by.
  float q_factor, k_factor;
  float decay, beta;
  /// For a selective scan: how much of the value goes straight to the output.
  float skip;
  /// The slopes of decay and of beta, by the inputs that they come from.
  float decay_slope, beta_slope;
  const float* old;
  float* next;
  float* out;

  /// For kCount vectors of the state's columns: one pass reads what the key recalls, and a second
  /// corrects that and reads what the query does.
  template <bool kCorrects, int kCount, class Part>
  HWY_INLINE void run(std::int64_t first, Part part) const {
    Floats sums[kCount];
    for (Floats& sum : sums) sum = hn::Zero(df);
    for (std::int64_t i = 0; kCorrects && i < key_size; ++i) {
      const float* line = old + i * value_size + first;
      for (int j = 0; j < kCount; ++j)
        sums[j] = hn::MulAdd(part.load(line + j * kLanes), splat(k[i]), sums[j]);
    }
    Floats changes[kCount];
    for (int j = 0; j < kCount; ++j) {
      const Floats value = part.load(v + first + j * kLanes);
      const Floats missing =
          kCorrects ? hn::NegMulAdd(sums[j], splat(decay * k_factor), value) : value;
      changes[j] = hn::Mul(missing, splat(beta * k_factor));
      sums[j] = kCorrects ? hn::Zero(df) : hn::Mul(value, splat(skip));
    }
    const Floats kept = splat(decay);
    for (std::int64_t i = 0; i < key_size; ++i) {
      const std::int64_t line = i * value_size + first;
      const Floats key = splat(k[i]);
      const Floats query = splat(q[i]);
      for (int j = 0; j < kCount; ++j) {
        const Floats state =
            hn::MulAdd(changes[j], key, hn::Mul(part.load(old + line + j * kLanes), kept));
        part.store(state, next + line + j * kLanes);
        sums[j] = hn::MulAdd(state, query, sums[j]);
      }
    }
    for (int j = 0; j < kCount; ++j)
      part.store(hn::Mul(sums[j], splat(q_factor)), out + first + j * kLanes);
  }
};

template <bool kCorrects>
HWY_NOINLINE void run_step(const Step step) {
  constexpr int kTogether = 4;
  std::int64_t first = 0;
  for (; first + kTogether * kLanes <= step.value_size; first += kTogether * kLanes)
    step.run<kCorrects, kTogether>(first, FullVector());
  for_each_vector(first, step.value_size,
                  [&](std::int64_t i, auto part) HWY_ATTR { step.run<kCorrects, 1>(i, part); });
}

inline double inverse_length(const float* x, std::int64_t size) {
  const auto square = [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats element = part.load(x + i);
    return hn::Mul(element, element);
  };
  return 1 / std::sqrt(sum_over(0, size, square) + ops::DeltaRule::kEps);
}

/// Row t of head h, but for where its states and its output are. `in` is of the op or its gradient.
template <class Op>
Step step_of(const Op& op, const auto& in, const Shape& cells, std::int64_t t, std::int64_t h) {
  constexpr bool kIsDelta = std::is_same_v<Op, ops::DeltaRule>;
  const auto row = [&](const Tensor& x) { return x.data<float>() + t * x.shape()[1]; };
  const auto of_head = [&](const Tensor& x) { return x.data<float>()[h]; };
  double a = of_head(in.bias);
  if constexpr (kIsDelta) {
    a += row(in.a)[h];
  } else {
    a += row(in.steps)[h];
  }
  const double rate = portable::exp(double{of_head(in.log_rates)});
  const double small = portable::exp(-std::fabs(a));
  const double softplus = std::max(a, 0.0) + portable::log(1 + small);
  const double softplus_slope = (a < 0 ? small : 1) / (1 + small);
  const double decay = portable::exp(-rate * softplus);
  Step step{.key_size = cells[2],
            .value_size = cells[3],
            .q_factor = 1,
            .k_factor = 1,
            .decay = static_cast<float>(decay),
            .decay_slope = static_cast<float>(-rate * decay * softplus_slope)};
  if constexpr (kIsDelta) {
    const auto [q, k, v] = op.columns_of(h, cells);
    step.q = row(in.qkv) + q, step.k = row(in.qkv) + k, step.v = row(in.qkv) + v;
    step.q_factor =
        static_cast<float>(inverse_length(step.q, step.key_size) / std::sqrt(step.key_size));
    step.k_factor = static_cast<float>(inverse_length(step.k, step.key_size));
    step.beta = 1 / (1 + portable::exp(-row(in.b)[h]));
    step.beta_slope = step.beta * (1 - step.beta);
  } else {
    const auto [x, b, c] = op.columns_of(h, cells);
    step.q = row(in.xbc) + c, step.k = row(in.xbc) + b, step.v = row(in.xbc) + x;
    step.beta = static_cast<float>(softplus);
    step.beta_slope = static_cast<float>(softplus_slope);
    step.skip = of_head(in.skips);
  }
  return step;
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
