#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

constexpr std::array kAllTypes{DType::f32, DType::f16, DType::bf16, DType::i8,
                               DType::u8,  DType::i32, DType::i64};

std::vector<Shape> shapes() {
  return {{0}, {3, 0}, {}, {1}, {7}, {16}, {3, 11}, {2, 3, 43}, {20001}};
}

/// The edges of every dtype, and ties of f16 and bf16.
Tensor special_values(DType dtype) {
  return Cases::values(dtype, {0.0,       -0.0,    NAN,    HUGE_VAL,  -HUGE_VAL, 1e-40,    0x1p-24,
                               0x1.8p-24, 0x1p-25, 6.1e-5, 0x1.002p0, 0x1.006p0, 0x1.01p0, 0x1.03p0,
                               65504,     65519,   65520,  -1e5,      3.4e38,    -3e9,     127.9,
                               -128.9,    255.5,   90,     -90,       -200,      0.5,      -0.5});
}

void add_casts(Cases& cases) {
  for (const DType from : kAllTypes) {
    for (const Shape& shape : shapes())
      cases.add({ops::Identity{}, {cases.normal(from, shape, 100)}});
    for (const DType to : kAllTypes) {
      for (const Shape& shape : {Shape{0}, Shape{1}, Shape{5, 7}})
        cases.add({ops::Cast{to}, {cases.normal(from, shape, 200)}});
      cases.add({ops::Cast{to}, {special_values(from)}});
    }
  }
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Tensor every_value = Tensor::empty(dtype, {65536});
    for (std::int64_t i = 0; i < every_value.size(); ++i) {
      reinterpret_cast<std::uint16_t*>(every_value.raw())[i] = static_cast<std::uint16_t>(i);
    }
    cases.add({ops::Cast{DType::f32}, {every_value}});
    cases.add({ops::Cast{dtype}, {cases.normal(DType::f32, {40001}, 1e-4)}});
  }
}

}  // namespace

void add_elementwise_cases(Cases& cases) {
  add_casts(cases);
  for (const DType dtype : kFloatTypes) {
    std::vector<Tensor> inputs{special_values(dtype)};
    for (const Shape& shape : shapes()) inputs.push_back(cases.normal(dtype, shape, 3));
    for (const Tensor& x : inputs) {
      // In gelu's negative tail 1 + erf cancels, so the error follows x and not the result.
      const Slack follows_x = [x](std::size_t, std::int64_t i, double) {
        return 8 * kEpsilon * std::fabs(load(x, i));
      };
      cases.add({ops::Relu{}, {x}});
      cases.add({ops::Silu{}, {x}, within(8 * kEpsilon, 1e-35)});
      cases.add({ops::Gelu{}, {x}, follows_x});
      cases.add({ops::Gelu{.tanh_approximation = true}, {x}, follows_x});
      cases.add({ops::Sigmoid{}, {x}, within(8 * kEpsilon, 1e-35)});
      cases.add({ops::SignedRoot{}, {x}, within(8 * kEpsilon, 1e-18)});
      cases.add({ops::Clamp{.least = -1.5F, .most = 2}, {x}});
      cases.add({ops::SoftCap{.cap = 3}, {x}, within(0, 3 * 4 * kEpsilon)});
      // The sigmoid's argument is rounded, and far out its relative error is that one's absolute.
      cases.add({ops::ClampedSwiglu{.limit = 4},
                 {x, cases.normal(dtype, x.shape(), 3)},
                 within(32 * kEpsilon, 1e-9)});
      cases.add({ops::Add{}, {x, cases.normal(dtype, x.shape())}, within(0)});
      cases.add({ops::Mul{}, {x, cases.normal(dtype, x.shape())}, within(0)});
      cases.add({ops::Div{}, {x, cases.uniform(dtype, x.shape(), 1, 99)}, within(0)});
    }
  }
}

}  // namespace anybit::conformance
