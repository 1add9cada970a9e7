// Recurrent layers, row by row. Columns and heads do not depend on each other, so a task takes some
// of those through all the rows, while their part of the state is in the CPU's cache.
#include <algorithm>
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "core/portable_math.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/recurrent.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// The state that a row reads, which is null for zeros, and the one that it writes.
struct Cells {
  Cells(const Tensor& cells, const Tensor& from, const Tensor& to, std::int64_t row) {
    const std::int64_t size = cells.shape().product(1, cells.shape().rank());
    const std::int32_t source = from.data<std::int32_t>()[row];
    old = source < 0 ? nullptr : cells.data<float>() + source * size;
    next = cells.data<float>() + to.data<std::int32_t>()[row] * size;
  }

  const float* old;
  float* next;
};

void causal_conv(const ops::CausalConv& /*op*/, In<ops::CausalConv> in, const Tensor& out) {
  const std::int64_t rows = in.x.shape()[0];
  const std::int64_t width = in.x.shape()[1];
  const std::int64_t last_tap = in.weight.shape()[0] - 1;
  const float* weight = in.weight.data<float>();
  const auto filter = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    for (std::int64_t t = 0; t < rows; ++t) {
      const Cells cell(in.cells, in.from, in.to, t);
      for_each_vector(begin, end, [&](std::int64_t i, auto part) HWY_ATTR {
        Floats sum = hn::Zero(df);
        for (std::int64_t tap = 0; tap <= last_tap; ++tap) {
          const Floats x = tap == last_tap       ? part.load(in.x.data<float>() + t * width + i)
                           : cell.old == nullptr ? hn::Zero(df)
                                                 : part.load(cell.old + tap * width + i);
          sum = hn::MulAdd(x, part.load(weight + tap * width + i), sum);
          if (tap > 0) part.store(x, cell.next + (tap - 1) * width + i);
        }
        part.store(sum, out.data<float>() + t * width + i);
      });
    }
  };
  parallel_for(width, rows < 8 ? kGrain : 512, filter);
}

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

double inverse_length(const float* x, std::int64_t size) {
  const auto square = [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats element = part.load(x + i);
    return hn::Mul(element, element);
  };
  return 1 / std::sqrt(sum_over(0, size, square) + ops::DeltaRule::kEps);
}

/// Takes each head through all rows. `complete(step, t, h, softplus)` sets what is the op's own.
template <bool kCorrects, class Inputs, class Complete>
void run_heads(const Inputs& in, const Tensor& speeds, const Tensor& out,
               const Complete& complete) {
  const Shape& shape = in.cells.shape();
  const std::int64_t rows = speeds.shape()[0];
  const std::int64_t head_floats = shape[2] * shape[3];
  const auto run_head = [&](std::int64_t h) {
    const double rate = portable::exp(double{in.log_rates.template data<float>()[h]});
    for (std::int64_t t = 0; t < rows; ++t) {
      const Cells cell(in.cells, in.from, in.to, t);
      float* next = cell.next + h * head_floats;
      if (cell.old == nullptr) std::fill_n(next, head_floats, 0.0F);
      const std::int64_t own = t * shape[1] + h;
      const double a = double{speeds.data<float>()[own]} + in.bias.template data<float>()[h];
      const double softplus = std::max(a, 0.0) + portable::log(1 + portable::exp(-std::fabs(a)));
      Step step{.key_size = shape[2],
                .value_size = shape[3],
                .q_factor = 1,
                .k_factor = 1,
                .decay = static_cast<float>(portable::exp(-rate * softplus)),
                .old = cell.old == nullptr ? next : cell.old + h * head_floats,
                .next = next,
                .out = out.data<float>() + own * shape[3]};
      complete(step, t, h, softplus);
      run_step<kCorrects>(step);
    }
  };
  parallel_for(shape[1], grain_for(rows * head_floats), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t head = begin; head < end; ++head) run_head(head);
  });
}

void delta_rule(const ops::DeltaRule& op, In<ops::DeltaRule> in, const Tensor& out) {
  run_heads<true>(
      in, in.a, out, [&](Step& step, std::int64_t t, std::int64_t h, double /*softplus*/) {
        const float* row = in.qkv.data<float>() + t * in.qkv.shape()[1];
        const auto [q, k, v] = op.columns_of(h, in.cells.shape());
        step.q = row + q, step.k = row + k, step.v = row + v;
        step.q_factor =
            static_cast<float>(inverse_length(step.q, step.key_size) / std::sqrt(step.key_size));
        step.k_factor = static_cast<float>(inverse_length(step.k, step.key_size));
        step.beta = 1 / (1 + portable::exp(-in.b.data<float>()[t * in.b.shape()[1] + h]));
      });
}

void selective_scan(const ops::SelectiveScan& op, In<ops::SelectiveScan> in, const Tensor& out) {
  run_heads<false>(in, in.steps, out,
                   [&](Step& step, std::int64_t t, std::int64_t h, double softplus) {
                     const float* row = in.xbc.data<float>() + t * in.xbc.shape()[1];
                     const auto [x, b, c] = op.columns_of(h, in.cells.shape());
                     step.q = row + c, step.k = row + b, step.v = row + x;
                     step.beta = static_cast<float>(softplus);
                     step.skip = in.skips.data<float>()[h];
                   });
}

}  // namespace

void add_recurrent(KernelTable& table) {
  table.add(causal_conv);
  table.add(delta_rule);
  table.add(selective_scan);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_recurrent)
}
#endif
