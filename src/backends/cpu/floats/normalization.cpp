// Softmax and the norms. One thread takes a whole line, so sums have one fixed order.
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/normalization.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.hpp"
#include "backends/cpu/simd/norm-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void softmax_row(const T* x, std::int64_t length, T* out) {
  Floats largest = splat(-HUGE_VALF);
  for_each_vector(0, length, [&](std::int64_t i, auto part) HWY_ATTR {
    largest = hn::Max(largest, part.fill_rest(part.load(x + i), -HUGE_VALF));
  });
  const Floats shift = splat(max_of_lanes(largest));
  // Computed twice, because a 16-bit output cannot hold it between the passes.
  const auto weight = [&](std::int64_t i, auto part)
                          HWY_ATTR { return exp_of_negative(hn::Sub(part.load(x + i), shift)); };
  const Floats scale = splat(static_cast<float>(1 / sum_over(0, length, weight)));
  for_each_vector(0, length, [&](std::int64_t i, auto part) HWY_ATTR {
    part.store(hn::Mul(weight(i, part), scale), out + i);
  });
}

/// Along a dimension that is not the last, each lane is a line of its own.
template <class T, class Part>
void softmax_columns(const T* x, std::int64_t length, std::int64_t stride, Part part, T* out) {
  const std::int64_t end = length * stride;
  Floats largest = splat(-HUGE_VALF);
  for (std::int64_t i = 0; i < end; i += stride) largest = hn::Max(largest, part.load(x + i));
  const auto weight = [&](std::int64_t i)
                          HWY_ATTR { return exp_of_negative(hn::Sub(part.load(x + i), largest)); };
  // Kahan's summation: the error does not grow with the length.
  Floats sum = hn::Zero(df);
  Floats lost = hn::Zero(df);
  for (std::int64_t i = 0; i < end; i += stride) {
    const Floats term = hn::Sub(weight(i), lost);
    const Floats next = hn::Add(sum, term);
    lost = hn::Sub(hn::Sub(next, sum), term);
    sum = next;
  }
  for (std::int64_t i = 0; i < end; i += stride) part.store(hn::Div(weight(i), sum), out + i);
}

void softmax(const ops::Softmax& op, In<ops::Softmax> in, const Tensor& out) {
  const ops::Softmax::Extents size = op.extents(in.x.shape());
  const std::int64_t strips = ceil_div(size.inner, kLanes);
  visit_floating(in.x.dtype(), [&]<class T>(T) {
    const T* x = in.x.data<T>();
    T* to = out.data<T>();
    const auto lines = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t column = task % strips * kLanes;
        const std::int64_t first = task / strips * size.length * size.inner + column;
        if (size.inner == 1) {
          softmax_row(x + first, size.length, to + first);
        } else if (column + kLanes <= size.inner) {
          softmax_columns(x + first, size.length, size.inner, FullVector{}, to + first);
        } else {
          softmax_columns(x + first, size.length, size.inner, Tail{size.inner - column},
                          to + first);
        }
      }
    };
    parallel_for(size.outer * strips, grain_for(2 * size.length), lines);
  });
}

void normalize(In<ops::LayerNorm> in, Norm norm, float eps, const Tensor& out) {
  const std::int64_t width = in.x.shape().columns();
  parallel_for(in.x.shape().rows(), grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(in.x.dtype(), [&]<class T>(T) {
      const T* bias = in.bias.defined() ? in.bias.data<T>() : nullptr;
      for (std::int64_t row = begin; row < end; ++row) {
        const T* x = in.x.data<T>() + row * width;
        RowNorm::of(x, width, norm, eps)
            .apply(x, width, in.weight.data<T>(), bias, out.data<T>() + row * width);
      }
    });
  });
}

void rms_norm(const ops::RmsNorm& op, In<ops::RmsNorm> in, const Tensor& out) {
  normalize({in.x, in.weight, Tensor()}, Norm::rms, op.eps, out);
}

void layer_norm(const ops::LayerNorm& op, In<ops::LayerNorm> in, const Tensor& out) {
  normalize(in, Norm::layer, op.eps, out);
}

void scale_columns(const ops::ScaleColumns& /*op*/, In<ops::ScaleColumns> in, const Tensor& out) {
  normalize({in.x, in.weight, in.bias}, Norm::none, 0, out);
}

}  // namespace

void add_normalization(KernelTable& table) {
  table.add(softmax);
  table.add(rms_norm);
  table.add(layer_norm);
  table.add(scale_columns);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_normalization)
}
#endif
