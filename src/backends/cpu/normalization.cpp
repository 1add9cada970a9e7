// Softmax and the norms. One thread takes a whole line, so sums have one fixed order.
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/normalization.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/math-inl.hpp"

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

void softmax(const ops::Softmax& op, const KernelArgs& args) {
  const ops::Softmax::Extents size = op.extents(args.inputs[0].shape());
  const std::int64_t strips = ceil_div(size.inner, kLanes);
  visit_floating(args.inputs[0].dtype(), [&]<class T>(T) {
    const T* x = args.inputs[0].data<T>();
    T* out = args.outputs[0].data<T>();
    const auto lines = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t column = task % strips * kLanes;
        const std::int64_t first = task / strips * size.length * size.inner + column;
        if (size.inner == 1) {
          softmax_row(x + first, size.length, out + first);
        } else if (column + kLanes <= size.inner) {
          softmax_columns(x + first, size.length, size.inner, Whole{}, out + first);
        } else {
          softmax_columns(x + first, size.length, size.inner, Tail{size.inner - column},
                          out + first);
        }
      }
    };
    parallel_for(size.outer * strips, grain_for(2 * size.length), lines);
  });
}

/// What is done to a row before its columns are scaled.
enum class Norm : std::uint8_t { none, rms, layer };

template <class T>
void normalize_row(const T* x, std::int64_t width, const T* weight, const T* bias, Norm norm,
                   float eps, T* out) {
  const auto count = static_cast<double>(width);
  Floats mean = hn::Zero(df);
  if (norm == Norm::layer) {
    const auto element = [&](std::int64_t i, auto part) HWY_ATTR { return part.load(x + i); };
    mean = splat(static_cast<float>(sum_over(0, width, element) / count));
  }
  Floats scale = splat(1);
  if (norm != Norm::none) {
    const double squares = sum_over(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
      const Floats centred = hn::Sub(part.load(x + i), mean);
      return hn::Mul(centred, centred);
    });
    scale = splat(static_cast<float>(1 / std::sqrt(squares / count + eps)));
  }
  for_each_vector(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats scaled =
        hn::Mul(hn::Mul(hn::Sub(part.load(x + i), mean), scale), part.load(weight + i));
    part.store(bias != nullptr ? hn::Add(scaled, part.load(bias + i)) : scaled, out + i);
  });
}

void normalize(const KernelArgs& args, const Tensor& bias, Norm norm, float eps) {
  const Tensor& x = args.inputs[0];
  const std::int64_t width = x.shape().columns();
  parallel_for(x.shape().rows(), grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(x.dtype(), [&]<class T>(T) {
      for (std::int64_t row = begin; row < end; ++row) {
        normalize_row(x.data<T>() + row * width, width, args.inputs[1].data<T>(),
                      bias.defined() ? bias.data<T>() : nullptr, norm, eps,
                      args.outputs[0].data<T>() + row * width);
      }
    });
  });
}

void rms_norm(const ops::RmsNorm& op, const KernelArgs& args) {
  normalize(args, Tensor(), Norm::rms, op.eps);
}

void layer_norm(const ops::LayerNorm& op, const KernelArgs& args) {
  normalize(args, args.inputs[2], Norm::layer, op.eps);
}

void scale_columns(const ops::ScaleColumns& /*op*/, const KernelArgs& args) {
  normalize(args, args.inputs[2], Norm::none, 0);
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
