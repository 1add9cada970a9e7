// Ops that read each element once: widen to float, compute, round, in one pass.
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "core/portable_math.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// out[i] = function(inputs[i]...)
template <class Function, class... Inputs>
void map(const Tensor& out, const Function& function, const Inputs&... inputs) {
  visit_floating(out.dtype(), [&]<class T>(T) {
    parallel_for(out.size(), kGrain, [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
      map_range(begin, end, out.data<T>(), function, inputs.template data<T>()...);
    });
  });
}

void activate(Activation activation, const Tensor& x, const Tensor& out) {
  visit_activation(activation, [&](const auto& function) { map(out, function, x); });
}

void relu(const ops::Relu& /*op*/, In<ops::Relu> in, const Tensor& out) {
  activate(Activation::relu, in.x, out);
}

void silu(const ops::Silu& /*op*/, In<ops::Silu> in, const Tensor& out) {
  activate(Activation::silu, in.x, out);
}

void gelu(const ops::Gelu& op, In<ops::Gelu> in, const Tensor& out) {
  activate(op.tanh_approximation ? Activation::gelu_tanh : Activation::gelu, in.x, out);
}

void logistic(const ops::Sigmoid& /*op*/, In<ops::Sigmoid> in, const Tensor& out) {
  map(out, [](Floats x) HWY_ATTR { return sigmoid(x); }, in.x);
}

void signed_root(const ops::SignedRoot& /*op*/, In<ops::SignedRoot> in, const Tensor& out) {
  map(out, [](Floats x) HWY_ATTR { return hn::CopySign(hn::Sqrt(hn::Abs(x)), x); }, in.x);
}

void soft_cap(const ops::SoftCap& op, In<ops::SoftCap> in, const Tensor& out) {
  map(out, [&](Floats x) HWY_ATTR { return soft_capped(x, op.cap); }, in.x);
}

/// Unlike Min and Max, this keeps a NaN on every instruction set.
HWY_INLINE Floats clamped(Floats x, float least, float most) {
  return hn::IfThenElse(hn::Gt(x, splat(most)), splat(most),
                        hn::IfThenElse(hn::Lt(x, splat(least)), splat(least), x));
}

void clamp(const ops::Clamp& op, In<ops::Clamp> in, const Tensor& out) {
  map(out, [&](Floats x) HWY_ATTR { return clamped(x, op.least, op.most); }, in.x);
}

void clamped_swiglu(const ops::ClampedSwiglu& op, In<ops::ClampedSwiglu> in, const Tensor& out) {
  const auto gated = [&](Floats a, Floats b) HWY_ATTR {
    const Floats gate = clamped(a, -HUGE_VALF, op.limit);
    const Floats up = clamped(b, -op.limit, op.limit);
    return hn::Mul(hn::Mul(gate, sigmoid(hn::Mul(gate, splat(op.alpha)))), hn::Add(up, splat(1)));
  };
  map(out, gated, in.a, in.b);
}

void add(const ops::Add& /*op*/, In<ops::Add> in, const Tensor& out) {
  map(out, [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); }, in.a, in.b);
}

void mul(const ops::Mul& /*op*/, In<ops::Mul> in, const Tensor& out) {
  map(out, [](Floats a, Floats b) HWY_ATTR { return hn::Mul(a, b); }, in.a, in.b);
}

void divide(const ops::Div& /*op*/, In<ops::Div> in, const Tensor& out) {
  map(out, [](Floats a, Floats b) HWY_ATTR { return hn::Div(a, b); }, in.a, in.b);
}

void copy_floats(const Tensor& x, std::int64_t from, std::int64_t count, const Tensor& out,
                 std::int64_t to) {
  visit_floating(x.dtype(), [&]<class From>(From) {
    visit_floating(out.dtype(), [&]<class To>(To) {
      convert_floats(x.data<From>() + from, count, out.data<To>() + to);
    });
  });
}

void cast(const ops::Cast& op, In<ops::Cast> in, const Tensor& out) {
  const Tensor& x = in.x;
  if (!is_floating(x.dtype()) || !is_floating(op.dtype)) return cast_integers(x, out);
  parallel_for(x.size(), 2 * kGrain, [&](std::int64_t begin, std::int64_t end) {
    copy_floats(x, begin, end - begin, out, begin);
  });
}

void embedding(const ops::Embedding& /*op*/, In<ops::Embedding> in, const Tensor& out) {
  const Tensor& table = in.table;
  const Tensor& ids = in.ids;
  const std::int64_t width = table.shape()[1];
  parallel_for(ids.size(), grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t t = begin; t < end; ++t) {
      copy_floats(table, ops::index_at(ids, t) * width, width, out, t * width);
    }
  });
}

/// It runs once per forward pass, on angles of 10^5 radians and more, so it computes in double.
void rope_table(const ops::RopeTable& /*op*/, In<ops::RopeTable> in, const Tensor& out) {
  const std::int64_t half = in.frequencies.size();
  const auto* positions = in.positions.data<std::int32_t>();
  const auto* frequencies = in.frequencies.data<float>();
  auto* table = out.data<float>();
  parallel_for(in.positions.size(), grain_for(32 * half),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t t = begin; t < end; ++t) {
                   for (std::int64_t i = 0; i < half; ++i) {
                     const float angle = static_cast<float>(positions[t]) * frequencies[i];
                     const auto [cos, sin] = portable::cos_and_sin(angle);
                     table[2 * t * half + i] = static_cast<float>(cos);
                     table[(2 * t + 1) * half + i] = static_cast<float>(sin);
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

void rope(const ops::Rope& /*op*/, In<ops::Rope> in, const Tensor& out) {
  const Tensor& x = in.x;
  const std::int64_t width = x.shape()[1];
  const std::int64_t half = in.table.shape()[2];
  parallel_for(x.shape()[0], grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(x.dtype(), [&]<class T>(T) {
      for (std::int64_t t = begin; t < end; ++t) {
        rotate_row(x.data<T>() + t * width, width, in.table.data<float>() + 2 * t * half, half,
                   out.data<T>() + t * width);
      }
    });
  });
}

}  // namespace

void add_elementwise(KernelTable& table) {
  table.add(relu);
  table.add(silu);
  table.add(gelu);
  table.add(logistic);
  table.add(signed_root);
  table.add(clamp);
  table.add(soft_cap);
  table.add(clamped_swiglu);
  table.add(add);
  table.add(mul);
  table.add(divide);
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
