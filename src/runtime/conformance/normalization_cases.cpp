#include <cmath>

#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {

void add_normalization_cases(Cases& cases) {
  const std::vector<Shape> lines{{0}, {0, 4},  {4, 0},     {1},       {5, 1},
                                 {7}, {3, 33}, {2, 5, 19}, {37, 576}, {2, 9001}};
  for (const DType dtype : kFloatTypes) {
    for (const Shape& shape : lines) {
      for (auto dim = -static_cast<std::int64_t>(shape.rank()); dim <= 0; ++dim) {
        cases.add({ops::Softmax{dim}, {cases.normal(dtype, shape, 4)}, within(32 * kEpsilon)});
      }
      const Tensor x = cases.normal(dtype, shape, 3);
      const Tensor weight = cases.normal(dtype, {shape.columns()});
      cases.add({ops::RmsNorm{}, {x, weight}, within(16 * kEpsilon)});
      const Tensor bias = cases.coin() ? cases.normal(dtype, weight.shape()) : Tensor();
      cases.add({ops::LayerNorm{}, {x, weight, bias}, within(16 * kEpsilon, 32 * kEpsilon)});
      // The product, of up to 27, is rounded before the bias may cancel it.
      cases.add({ops::ScaleColumns{}, {x, weight, bias}, within(0, 32 * kEpsilon)});
    }
    // Rows that are huge, masked, all masked, and NaN.
    const Tensor hard = Cases::values(dtype, {60000, 59968, -60000, 1, -HUGE_VAL, 2, -HUGE_VAL,
                                              -HUGE_VAL, -HUGE_VAL, 1, NAN, 2})
                            .reshape({4, 3});
    cases.add({ops::Softmax{}, {hard}, within(32 * kEpsilon)});
    cases.add({ops::Softmax{0}, {hard}, within(32 * kEpsilon)});
    cases.add({ops::RmsNorm{}, {hard, cases.normal(dtype, {3})}, within(16 * kEpsilon)});
    cases.add({ops::RmsNorm{}, {Tensor::zeros(dtype, {2, 9}), cases.normal(dtype, {9})}});
    // A large mean, which ruins a variance computed as E[x²] - E[x]².
    cases.add({ops::LayerNorm{},
               {cases.uniform(dtype, {3, 70}, 200, 208), cases.normal(dtype, {70})},
               within(0, 1024 * kEpsilon)});
  }
}

}  // namespace anybit::conformance
