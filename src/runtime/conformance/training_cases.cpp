#include <cmath>

#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {

void add_training_cases(Cases& cases) {
  // Sums of small whole numbers are exact in any order.
  const auto whole = [&](std::int64_t rows, std::int64_t columns) {
    return cases.uniform(DType::f32, {rows, columns}, -3, 3);
  };
  for (const auto& [rows, width, depth] : kProductShapes) {
    const std::int64_t rank = cases.pick(std::array{1, 4, 16, 35});
    const Tensor x = whole(rows, depth);
    const Tensor a = whole(rank, depth);
    const Tensor b = whole(width, rank);
    cases.add({ops::LoraBranch{0.5}, {x, a, b, whole(rows, width)}, within(0)});
    cases.add({ops::LoraBranchBackward{0.5},
               {whole(rows, width), x, a, b, whole(rows, rank),
                cases.coin() ? whole(rows, depth) : Tensor()},
               within(0)});
  }

  const std::vector<Shape> lines{{0, 4}, {5, 1}, {3, 33}, {37, 576}, {2, 9001}};
  for (const DType dtype : kFloatTypes) {
    for (const Shape& shape : lines) {
      const Tensor grad = cases.normal(dtype, shape);
      const Tensor x = cases.normal(dtype, shape, 3);
      // Terms of up to a few dozen may cancel. An eps of 1 keeps a short row's from being larger.
      const Slack slack = within(32 * kEpsilon, 256 * kEpsilon);
      cases.add({ops::RmsNormBackward{shape[1] > 8 ? 1e-5F : 1},
                 {grad, x, cases.normal(dtype, {shape[1]})},
                 slack});
      for (std::size_t i = 0; i < names_of(Activation()).size(); ++i) {
        const auto activation = static_cast<Activation>(i);
        const Tensor b = cases.normal(dtype, shape);
        cases.add({ops::Gate{{}, activation}, {x, b}, slack});
        cases.add({ops::GateBackward{activation}, {grad, x, b}, slack});
      }
      const Tensor labels = cases.uniform(DType::i64, {shape[0]}, 0, shape[1] - 1);
      for (const float cap : {0.0F, 5.0F})
        cases.add({ops::CrossEntropy{cap}, {x, labels}, within(64 * kEpsilon, 64 * kEpsilon)});
    }
    // Rows that are huge, masked, and NaN.
    const Tensor hard =
        Cases::values(dtype, {60000, 59968, -60000, 1, -HUGE_VAL, 2, 1, NAN, 2}).reshape({3, 3});
    cases.add({ops::CrossEntropy{},
               {hard, Cases::values(DType::i64, {2, 0, 0})},
               within(32 * kEpsilon, 4 * kEpsilon)});
  }
}

}  // namespace anybit::conformance
