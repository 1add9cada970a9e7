// The gradients of recurrent layers. A task takes one head back through one sequence. It needs the
// state before each row, so it first goes forward and keeps one for each segment of rows; the
// states within a segment are computed again when its turn comes.
#include <cmath>
#include <vector>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/recurrent_backward.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/floats/recurrent_step-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

void causal_conv_backward(const ops::CausalConvBackward& /*op*/, In<ops::CausalConvBackward> in,
                          const Tensor& out) {
  const std::int64_t rows = in.grad.shape()[0];
  const std::int64_t width = in.grad.shape()[1];
  const std::int64_t taps = in.weight.shape()[0];
  const auto filter = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    for (std::int64_t t = begin; t < end; ++t) {
      std::int64_t reach = std::min<std::int64_t>(taps, 1);
      while (reach < std::min(taps, rows - t) && ops::index_at(in.from, t + reach) != -1) ++reach;
      const float* grad = in.grad.data<float>() + t * width;
      const float* weight = in.weight.data<float>();
      for_each_vector(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
        Floats sum = hn::Zero(df);
        for (std::int64_t later = 0; later < reach; ++later) {
          sum = hn::MulAdd(part.load(grad + later * width + i),
                           part.load(weight + (taps - 1 - later) * width + i), sum);
        }
        part.store(sum, out.data<float>() + t * width + i);
      });
    }
  };
  parallel_for(rows, grain_for(taps * width), filter);
}

HWY_INLINE float dot(const float* a, const float* b, std::int64_t size) {
  return static_cast<float>(sum_over(0, size, [&](std::int64_t i, auto part) HWY_ATTR {
    return hn::Mul(part.load(a + i), part.load(b + i));
  }));
}

/// out = y · kept + x · factor
HWY_INLINE void mix(const float* y, float kept, const float* x, float factor, std::int64_t size,
                    float* out) {
  const auto both = [&](Floats a, Floats b)
                        HWY_ATTR { return hn::MulAdd(b, splat(factor), hn::Mul(a, splat(kept))); };
  map_range(0, size, out, both, y, x);
}

/// Where the gradients of a row go.
struct Targets {
  float *q, *k, *v;
  /// Of what the decay comes from, and what beta does. In a selective scan those are one.
  float *for_decay, *for_beta;
};

/// `for_state` is the gradient of the state after the row, and becomes that of the state before.
/// `room` has two values' floats.
template <bool kCorrects>
HWY_NOINLINE void step_back(const Step& s, const float* grad, float* for_state, float* room,
                            const Targets& to) {
  const std::int64_t size = s.value_size;
  float* missing = room;
  float* for_change = room + size;
  std::copy_n(s.v, size, missing);
  std::fill_n(for_change, size, 0.0F);
  for (std::int64_t i = 0; i < s.key_size; ++i) {
    float* line = for_state + i * size;
    const float k = s.k[i] * s.k_factor;
    if (kCorrects) mix(missing, 1, s.old + i * size, -k * s.decay, size, missing);
    mix(line, 1, grad, s.q[i] * s.q_factor, size, line);
    mix(for_change, 1, line, k, size, for_change);
    to.q[i] = dot(s.next + i * size, grad, size);
  }
  float for_decay = 0;
  for (std::int64_t i = 0; i < s.key_size; ++i) {
    float* line = for_state + i * size;
    const float* old = s.old + i * size;
    const float recalled = kCorrects ? s.beta * dot(old, for_change, size) : 0;
    const float k = s.k[i] * s.k_factor;
    to.k[i] = s.beta * dot(line, missing, size) - s.decay * recalled;
    for_decay += dot(line, old, size) - k * recalled;
    mix(line, s.decay, for_change, kCorrects ? -k * s.beta * s.decay : 0, size, line);
  }
  mix(for_change, s.beta, grad, s.skip, size, to.v);
  *to.for_beta = dot(for_change, missing, size) * s.beta_slope;
  *to.for_decay = for_decay * s.decay_slope + (kCorrects ? 0 : *to.for_beta);

  const auto before_normalizing = [&](const float* x, float factor, float* own) HWY_ATTR {
    const auto inverse = static_cast<float>(inverse_length(x, s.key_size));
    mix(own, factor, x, -factor * inverse * inverse * dot(own, x, s.key_size), s.key_size, own);
  };
  if (kCorrects) before_normalizing(s.q, s.q_factor, to.q);
  if (kCorrects) before_normalizing(s.k, s.k_factor, to.k);
}

/// `targets(t, h)` gives those of a row and a head.
template <class Op>
void heads_back(const Op& op, const auto& in, const Shape& cell, const auto& targets) {
  constexpr bool kCorrects = std::is_same_v<Op, ops::DeltaRule>;
  const auto one = [&](std::int64_t h, std::int64_t first, std::int64_t length) {
    constexpr std::int64_t kSegment = 16;
    const std::int64_t segments = ceil_div(length, kSegment);
    const std::int64_t floats = cell[2] * cell[3];
    // The states that begin the segments, those within one, the state's gradient, and room.
    const Tensor memory =
        Tensor::empty(DType::f32, {(segments + kSegment + 1) * floats + 2 * cell[3]});
    float* const starts = memory.data<float>();
    float* const within = starts + segments * floats;
    float* const for_state = within + kSegment * floats;
    float* const room = for_state + floats;
    std::fill_n(starts, floats, 0.0F);
    std::fill_n(for_state, floats, 0.0F);

    std::vector<Step> steps;
    for (std::int64_t i = 0; i < length; ++i) {
      Step& step = steps.emplace_back(step_of(op, in, cell, first + i, h));
      step.out = room;
      step.old =
          i % kSegment == 0 ? starts + i / kSegment * floats : within + (i % kSegment - 1) * floats;
      step.next = within + i % kSegment * floats;
      if (i / kSegment + 1 == segments) continue;
      Step onward = step;
      onward.next = starts + (i / kSegment + 1) * floats;
      if (i % kSegment != 0) onward.old = onward.next;
      run_step<kCorrects>(onward);
    }
    for (std::int64_t top = (segments - 1) * kSegment; top >= 0; top -= kSegment) {
      const std::int64_t end = std::min(top + kSegment, length);
      for (std::int64_t i = top; i < end; ++i) run_step<kCorrects>(steps.data()[i]);
      for (std::int64_t t = first + end - 1; t >= first + top; --t) {
        const float* grad = in.grad.template data<float>() + (t * cell[1] + h) * cell[3];
        step_back<kCorrects>(steps.data()[t - first], grad, for_state, room, targets(t, h));
      }
    }
  };
  for_each_head(ops::sequence_starts(in.from, -1), cell[1], one);
}

float* row_of(const Tensor& x, std::int64_t t) { return x.data<float>() + t * x.shape()[1]; }

void delta_rule_backward(const ops::DeltaRuleBackward& op, In<ops::DeltaRuleBackward> in,
                         Out<ops::DeltaRuleBackward> out) {
  heads_back(ops::DeltaRule{op.key_heads}, in, op.cell, [&](std::int64_t t, std::int64_t h) {
    const auto [q, k, v] = ops::DeltaRule{op.cell[1]}.columns_of(h, op.cell);
    float* row = row_of(out.for_qkv, t);
    return Targets{row + q, row + k, row + v, row_of(out.for_a, t) + h, row_of(out.for_b, t) + h};
  });
}

void selective_scan_backward(const ops::SelectiveScanBackward& op,
                             In<ops::SelectiveScanBackward> in,
                             Out<ops::SelectiveScanBackward> out) {
  heads_back(ops::SelectiveScan{op.groups}, in, op.cell, [&](std::int64_t t, std::int64_t h) {
    const auto [x, b, c] = ops::SelectiveScan{op.cell[1]}.columns_of(h, op.cell);
    float* row = row_of(out.for_xbc, t);
    float* for_step = row_of(out.for_steps, t) + h;
    return Targets{row + c, row + b, row + x, for_step, for_step};
  });
}

}  // namespace

void add_recurrent_backward(KernelTable& table) {
  table.add(causal_conv_backward);
  table.add(delta_rule_backward);
  table.add(selective_scan_backward);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_recurrent_backward)
}
#endif
