// The gradients of norms and gates, and the loss. One thread takes a whole row.
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "core/portable_math.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/training.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.hpp"
#include "backends/cpu/simd/norm-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void norm_row_backward(const T* grad, const T* x, const T* weight, std::int64_t width, float eps,
                       T* out) {
  const Floats scale = splat(RowNorm::of(x, width, Norm::rms, eps).scale);
  const auto g = [&](std::int64_t i, auto part)
                     HWY_ATTR { return hn::Mul(part.load(grad + i), part.load(weight + i)); };
  const auto unit = [&](std::int64_t i, auto part)
                        HWY_ATTR { return hn::Mul(part.load(x + i), scale); };
  const double sum = sum_over(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
    return hn::Mul(g(i, part), unit(i, part));
  });
  const Floats mean = splat(static_cast<float>(sum / static_cast<double>(width)));
  for_each_vector(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
    part.store(hn::Mul(hn::NegMulAdd(unit(i, part), mean, g(i, part)), scale), out + i);
  });
}

void rms_norm_backward(const ops::RmsNormBackward& op, In<ops::RmsNormBackward> in,
                       const Tensor& out) {
  const std::int64_t width = in.x.shape().columns();
  parallel_for(in.x.shape().rows(), grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(in.x.dtype(), [&]<class T>(T) {
      for (std::int64_t i = begin * width; i < end * width; i += width) {
        norm_row_backward(in.grad.data<T>() + i, in.x.data<T>() + i, in.weight.data<T>(), width,
                          op.eps, out.data<T>() + i);
      }
    });
  });
}

/// Calls `body(first, count)` for short pieces of the elements, on all threads. Read as floats a
/// piece at a time, they need no code for each dtype and each activation.
constexpr std::int64_t kPiece = 512;
void in_pieces(std::int64_t size, FunctionRef<void(std::int64_t, std::int64_t)> body) {
  parallel_for(ceil_div(size, kPiece), kGrain / kPiece, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin * kPiece; first < end * kPiece; first += kPiece)
      body(first, std::min(kPiece, size - first));
  });
}

void gate(const ops::Gate& op, In<ops::Gate> in, const Tensor& out) {
  in_pieces(out.size(), [&](std::int64_t first, std::int64_t count) HWY_ATTR {
    float room[2][kPiece];
    const float* gates = as_floats(in.a, first, count, room[0]);
    const float* values = as_floats(in.b, first, count, room[1]);
    visit_share(op.activation, [&](const auto& share) HWY_ATTR {
      const auto gated = [&](Floats a, Floats b)
                             HWY_ATTR { return hn::Mul(hn::Mul(a, share(a).value), b); };
      map_range(0, count, room[0], gated, gates, values);
    });
    write_floats(room[0], count, out, first);
  });
}

void gate_backward(const ops::GateBackward& op, In<ops::GateBackward> in,
                   Out<ops::GateBackward> out) {
  in_pieces(in.grad.size(), [&](std::int64_t first, std::int64_t count) HWY_ATTR {
    float room[3][kPiece];
    const float* gates = as_floats(in.a, first, count, room[0]);
    const float* values = as_floats(in.b, first, count, room[1]);
    const float* grads = as_floats(in.grad, first, count, room[2]);
    visit_share(op.activation, [&](const auto& share_of) HWY_ATTR {
      for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
        const Floats a = part.load(gates + i);
        const Floats grad = part.load(grads + i);
        const Share share = share_of(a);
        const Floats slope = hn::MulAdd(a, share.slope, share.value);
        part.store(hn::Mul(hn::Mul(grad, part.load(values + i)), slope), room[0] + i);
        part.store(hn::Mul(grad, hn::Mul(a, share.value)), room[1] + i);
      });
    });
    write_floats(room[0], count, out.for_a, first);
    write_floats(room[1], count, out.for_b, first);
  });
}

/// Turns a row of logits into its gradient, and gives its loss.
template <bool kCapped, class T>
float cross_entropy_row(T* logits, std::int64_t width, std::int64_t label, float cap) {
  const auto z = [&](std::int64_t i, auto part) HWY_ATTR {
    return kCapped ? soft_capped(part.load(logits + i), cap) : part.load(logits + i);
  };
  Floats largest = splat(-HUGE_VALF);
  for_each_vector(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
    largest = hn::Max(largest, part.fill_rest(z(i, part), -HUGE_VALF));
  });
  const Floats shift = splat(max_of_lanes(largest));
  const double sum = sum_over(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
    return exp_of_negative(hn::Sub(z(i, part), shift));
  });

  const Floats scale = splat(static_cast<float>(1 / sum));
  const auto gradient = [&](Floats capped, float wanted) HWY_ATTR {
    const Floats for_z = hn::MulSub(exp_of_negative(hn::Sub(capped, shift)), scale, splat(wanted));
    if constexpr (!kCapped) return for_z;
    const Floats tanh = hn::Mul(capped, splat(1 / cap));
    return hn::Mul(for_z, hn::NegMulAdd(tanh, tanh, splat(1)));
  };
  const Floats right = z(label, Tail{1});
  for_each_vector(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
    part.store(gradient(z(i, part), 0), logits + i);
  });
  Tail{1}.store(gradient(right, 1), logits + label);
  return static_cast<float>(portable::log(sum) + hn::GetLane(shift) - hn::GetLane(right));
}

void cross_entropy(const ops::CrossEntropy& op, In<ops::CrossEntropy> in, const Tensor& out) {
  const std::int64_t width = in.logits.shape()[1];
  parallel_for(out.size(), grain_for(4 * width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(in.logits.dtype(), [&]<class T>(T) {
      const auto loss = op.cap == 0 ? cross_entropy_row<false, T> : cross_entropy_row<true, T>;
      for (std::int64_t row = begin; row < end; ++row) {
        out.data<float>()[row] = loss(in.logits.data<T>() + row * width, width,
                                      in.labels.data<std::int64_t>()[row], op.cap);
      }
    });
  });
}

}  // namespace

void add_training(KernelTable& table) {
  table.add(rms_norm_backward);
  table.add(gate);
  table.add(gate_backward);
  table.add(cross_entropy);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_training)
}
#endif
