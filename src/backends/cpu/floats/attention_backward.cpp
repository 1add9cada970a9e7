// The gradients of attention. A task is one head of one sequence. It takes a block of queries at a
// time, and computes their softmax again, so no more than that block's scores ever exist.
#include <cmath>

#include "backends/cpu/kernel_table.hpp"
#include "core/portable_math.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/attention_backward.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/thin-inl.hpp"
#include "backends/cpu/simd/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

using Op = ops::AttentionBackward;

/// One query's row of a block. In `weights` its dot products become the softmax's weights, and in
/// `grads` the weights' gradients become those of the dot products. `slopes` is room for as many.
void through_softmax(const Op& op, float sink, std::int64_t count,
                     FunctionRef<void(float* scores)> mask, float* weights, float* grads,
                     float* slopes) {
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    Floats score = hn::Mul(part.load(weights + i), splat(op.scale));
    Floats slope = splat(op.scale);
    if (op.cap != 0) {
      score = soft_capped(score, op.cap);
      const Floats tanh = hn::Div(score, splat(op.cap));
      slope = hn::Mul(slope, hn::NegMulAdd(tanh, tanh, splat(1)));
    }
    part.store(score, weights + i);
    part.store(slope, slopes + i);
  });
  mask(weights);
  Floats most = splat(sink);
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    most = hn::Max(most, part.fill_rest(part.load(weights + i), -HUGE_VALF));
  });
  const float largest = max_of_lanes(most);
  const double sum = sum_over(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats weight = exp_of_negative(hn::Sub(part.load(weights + i), splat(largest)));
    part.store(weight, weights + i);
    return weight;
  });
  const Floats share = splat(static_cast<float>(1 / (sum + portable::exp(sink - largest))));
  const double mean = sum_over(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats weight = hn::Mul(part.load(weights + i), share);
    part.store(weight, weights + i);
    return hn::Mul(weight, part.load(grads + i));
  });
  const auto for_dots = [&](Floats weight, Floats grad, Floats slope) HWY_ATTR {
    return hn::Mul(hn::Mul(weight, hn::Sub(grad, splat(static_cast<float>(mean)))), slope);
  };
  map_range(0, count, grads, for_dots, weights, grads, slopes);
}

void one_head(const Op& op, In<Op> in, Out<Op> out, std::int64_t head, std::int64_t first,
              std::int64_t length) {
  const std::int64_t sharing = in.q.shape()[1] / in.k.shape()[1];
  const auto part = [&](const Tensor& x, std::int64_t shared_by = 1) {
    const std::int64_t size = x.shape()[1] / (op.heads / shared_by);
    return View::of(x).some_rows(first, length).some_columns(head / shared_by * size, size);
  };
  const Padded k(part(in.k, sharing)), q(part(in.q)), grad(part(in.grad));
  const Padded turned_k(k.transposed()), turned_v(Padded(part(in.v, sharing)).transposed());
  const Padded for_k(length, k.columns), for_v(length, grad.columns);
  const std::int64_t block = std::min(kBrickDepth, length);
  const Padded all_weights(block, length + 16), all_grads(block, length + 16),
      slopes(1, length + 16);
  const float sink = in.sinks.defined() ? in.sinks.data<float>()[head] : -HUGE_VALF;

  for (std::int64_t top = 0; top < length; top += block) {
    const std::int64_t rows = std::min(block, length - top);
    const std::int64_t oldest = op.first_visible(top);
    const std::int64_t seen = top + rows - oldest;
    // Whole vectors are faster, and what lies past the last key is masked.
    const std::int64_t width = ceil_div(seen, kLanes) * kLanes;
    const View weights = all_weights.some_rows(0, rows).some_columns(0, width);
    const View grads = all_grads.some_rows(0, rows).some_columns(0, width);
    ThinProduct{q.some_rows(top, rows), turned_k.some_columns(oldest, width), weights}.run();
    ThinProduct{grad.some_rows(top, rows), turned_v.some_columns(oldest, width), grads}.run();
    for (std::int64_t i = 0; i < rows; ++i) {
      const std::int64_t place = top + i;
      const auto mask = [&](float* scores) {
        std::fill_n(scores, op.first_visible(place) - oldest, -HUGE_VALF);
        std::fill(scores + (place + 1 - oldest), scores + width, -HUGE_VALF);
        for (std::int64_t p = oldest; in.chosen.defined() && p <= place; ++p) {
          if (!Op::is_chosen(in.chosen, first + place, p)) scores[p - oldest] = -HUGE_VALF;
        }
      };
      through_softmax(op, sink, width, mask, weights.at(i, 0), grads.at(i, 0), slopes.data);
    }
    const View for_dots = grads.some_columns(0, seen);
    const View own_k = for_k.some_rows(oldest, seen), own_v = for_v.some_rows(oldest, seen);
    ThinProduct{for_dots, k.some_rows(oldest, seen), part(out.for_q).some_rows(top, rows)}.run();
    ThinProduct{for_dots.transposed(), q.some_rows(top, rows), own_k, own_k}.run();
    ThinProduct{weights.some_columns(0, seen).transposed(), grad.some_rows(top, rows), own_v, own_v}
        .run();
  }
  for_k.copy_to(part(out.for_k));
  for_v.copy_to(part(out.for_v));
}

void attention_backward(const Op& op, In<Op> in, Out<Op> out) {
  for_each_head(ops::sequence_starts(in.positions, 0), op.heads,
                [&](std::int64_t head, std::int64_t first, std::int64_t length) {
                  one_head(op, in, out, head, first, length);
                });
}

}  // namespace

void add_attention_backward(KernelTable& table) { table.add(attention_backward); }

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_attention_backward)
}
#endif
