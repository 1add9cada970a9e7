// Ops that read each element once: widen to float, compute, round, in one pass.
#include <cmath>
#include <numbers>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// out[i] = function(inputs[i]...), for the inputs that `kInput` lists.
template <std::size_t... kInput, class Function>
void map(const KernelArgs& args, const Function& function) {
  visit_floating(args.outputs[0].dtype(), [&]<class T>(T) {
    parallel_for(args.outputs[0].size(), kGrain,
                 [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
                   const T* in[] = {args.inputs[kInput].template data<T>()...};
                   T* out = args.outputs[0].data<T>();
                   for_each_vector(begin, end, [&](std::int64_t i, auto part) HWY_ATTR {
                     part.store(function(part.load(in[kInput] + i)...), out + i);
                   });
                 });
  });
}

void relu(const ops::Relu& /*op*/, const KernelArgs& args) {
  map<0>(args, [](Floats x) HWY_ATTR { return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(df)), x); });
}

void silu(const ops::Silu& /*op*/, const KernelArgs& args) {
  map<0>(args, [](Floats x) HWY_ATTR { return hn::Mul(x, sigmoid(x)); });
}

void gelu(const ops::Gelu& op, const KernelArgs& args) {
  if (!op.tanh_approximation) {
    return map<0>(args, [](Floats x) HWY_ATTR { return hn::Mul(x, normal_cdf(x)); });
  }
  // (1 + tanh u) / 2 = sigmoid(2 u)
  constexpr auto kSlope = static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  map<0>(args, [](Floats x) HWY_ATTR {
    return hn::Mul(x, sigmoid(hn::Mul(x, polynomial(hn::Mul(x, x), kSlope, kSlope * 0.044715F))));
  });
}

void add(const ops::Add& /*op*/, const KernelArgs& args) {
  map<0, 1>(args, [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); });
}

void mul(const ops::Mul& /*op*/, const KernelArgs& args) {
  map<0, 1>(args, [](Floats a, Floats b) HWY_ATTR { return hn::Mul(a, b); });
}

void copy_floats(const Tensor& x, std::int64_t from, std::int64_t count, const Tensor& out,
                 std::int64_t to) {
  visit_floating(x.dtype(), [&]<class From>(From) {
    visit_floating(out.dtype(), [&]<class To>(To) {
      convert_floats(x.data<From>() + from, count, out.data<To>() + to);
    });
  });
}

void cast(const ops::Cast& op, const KernelArgs& args) {
  const Tensor& x = args.inputs[0];
  if (!is_floating(x.dtype()) || !is_floating(op.dtype)) return cast_integers(x, args.outputs[0]);
  parallel_for(x.size(), 2 * kGrain, [&](std::int64_t begin, std::int64_t end) {
    copy_floats(x, begin, end - begin, args.outputs[0], begin);
  });
}

void embedding(const ops::Embedding& /*op*/, const KernelArgs& args) {
  const Tensor& table = args.inputs[0];
  const Tensor& ids = args.inputs[1];
  const std::int64_t width = table.shape()[1];
  parallel_for(ids.size(), grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t t = begin; t < end; ++t) {
      copy_floats(table, ops::index_at(ids, t) * width, width, args.outputs[0], t * width);
    }
  });
}

/// Runs once per forward pass, on angles of up to 10^5 radians: libm's range reduction is worth
/// more here than speed.
void rope_table(const ops::RopeTable& /*op*/, const KernelArgs& args) {
  const std::int64_t half = args.inputs[1].size();
  const auto* positions = args.inputs[0].data<std::int32_t>();
  const auto* frequencies = args.inputs[1].data<float>();
  auto* table = args.outputs[0].data<float>();
  parallel_for(args.inputs[0].size(), grain_for(32 * half),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t t = begin; t < end; ++t) {
                   for (std::int64_t i = 0; i < half; ++i) {
                     const float angle = static_cast<float>(positions[t]) * frequencies[i];
                     table[2 * t * half + i] = std::cos(angle);
                     table[(2 * t + 1) * half + i] = std::sin(angle);
                   }
                 }
               });
}

template <class T>
void rotate_row(const T* x, std::int64_t width, const float* table, std::int64_t half, T* out) {
  for (std::int64_t head = 0; head < width; head += 2 * half) {
    for_each_vector(0, half, [&](std::int64_t i, auto part) HWY_ATTR {
      const Floats cos = part.load(table + i);
      const Floats sin = part.load(table + half + i);
      const Floats a = part.load(x + head + i);
      const Floats b = part.load(x + head + half + i);
      part.store(hn::NegMulAdd(b, sin, hn::Mul(a, cos)), out + head + i);
      part.store(hn::MulAdd(a, sin, hn::Mul(b, cos)), out + head + half + i);
    });
  }
}

void rope(const ops::Rope& /*op*/, const KernelArgs& args) {
  const Tensor& x = args.inputs[0];
  const std::int64_t width = x.shape()[1];
  const std::int64_t half = args.inputs[1].shape()[2];
  parallel_for(x.shape()[0], grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(x.dtype(), [&]<class T>(T) {
      for (std::int64_t t = begin; t < end; ++t) {
        rotate_row(x.data<T>() + t * width, width, args.inputs[1].data<float>() + 2 * t * half,
                   half, args.outputs[0].data<T>() + t * width);
      }
    });
  });
}

}  // namespace

void add_elementwise(KernelTable& table) {
  table.add(relu);
  table.add(silu);
  table.add(gelu);
  table.add(add);
  table.add(mul);
  table.add(cast);
  table.add(embedding);
  table.add(rope_table);
  table.add(rope);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_elementwise)
}
#endif
