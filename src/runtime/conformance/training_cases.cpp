#include <cmath>

#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {

namespace {

/// `mark` where a sequence begins, and else the row's place in its sequence.
Tensor sequences_of(Cases& cases, std::int64_t rows, std::int32_t mark) {
  const Tensor marks = cases.uniform(DType::i32, {rows}, 0, 60);
  for (std::int32_t place = 0; std::int32_t& one : marks.span<std::int32_t>()) {
    place = one == 0 ? 0 : place;
    one = place++ == 0 ? mark : place - 1;
  }
  return marks;
}

void add_mixer_gradients(Cases& cases) {
  const auto floats = [&](const Shape& shape, double deviation = 1) {
    return cases.normal(DType::f32, shape, deviation);
  };
  using Sizes = std::array<std::int64_t, 4>;
  for (const std::int64_t rows : {0, 1, 5, 150}) {
    const Tensor from = sequences_of(cases, rows, -1);
    for (const auto& [shared, heads, keys, values] :
         {Sizes{1, 1, 1, 1}, {2, 6, 5, 19}, {3, 3, 20, 70}, {1, 2, 128, 64}}) {
      const Tensor grad = floats({rows, heads * values}, 0.3);
      const Tensor chosen =
          cases.uniform(DType::i32, {rows, ops::KvLayout::pages_for(rows)}, 0, INT32_MAX);
      const Tensor positions = sequences_of(cases, rows, 0);
      for (std::int64_t t = 0; t < rows; ++t) {  // Each row sees itself.
        const std::int64_t place = ops::index_at(positions, t);
        chosen.slice(t, 1).data<std::int32_t>()[place / ops::kPageTokens] |=
            1 << place % ops::kPageTokens;
      }
      cases.add({ops::AttentionBackward{heads, 0.2F, cases.pick(std::array{0, 0, 1, 37}),
                                        cases.pick(std::array{0.0F, 2.0F})},
                 {grad, floats({rows, heads * keys}), floats({rows, shared * keys}),
                  floats({rows, shared * values}), positions,
                  cases.coin() ? floats({heads}) : Tensor(), cases.coin() ? chosen : Tensor()},
                 within(64 * kEpsilon, 128 * kEpsilon)});

      const Shape cell{1, heads, keys, values};
      const Shape row{rows, 2 * shared * keys + heads * values};
      // A short query or key would magnify the error of its direction's gradient.
      const Tensor qkv = keys < 8 ? cases.uniform(DType::f32, row, 1, 3) : floats(row);
      cases.add({ops::DeltaRuleBackward{shared, cell},
                 {grad, qkv, floats({rows, heads}, 3), floats({rows, heads}, 3), floats({heads}),
                  floats({heads}), from},
                 within(64 * kEpsilon, 256 * kEpsilon)});
      cases.add({ops::SelectiveScanBackward{shared, cell},
                 {grad, floats(row, 0.3), floats({rows, heads}), floats({heads}), floats({heads}),
                  floats({heads}), from},
                 within(64 * kEpsilon, 256 * kEpsilon)});
      cases.add({ops::CausalConvBackward{},
                 {grad, floats({heads, heads * values}), from},
                 within(0, 16 * kEpsilon)});
    }
  }
}

}  // namespace

void add_training_cases(Cases& cases) {
  // Sums of small whole numbers are exact in any order.
  const auto whole = [&](std::int64_t rows, std::int64_t columns) {
    return cases.uniform(DType::f32, {rows, columns}, -3, 3);
  };
  for (const auto& [rows, width, depth] : kProductShapes) {
    const std::int64_t rank = cases.pick(std::array{1, 4, 16, 35, 70});
    const Tensor x = whole(rows, depth);
    const Tensor a = whole(rank, depth);
    const Tensor b = whole(width, rank);
    cases.add({ops::AddLora{.single = true}, {whole(rows, width), x, Tensor(), a, b}, within(0)});
    cases.add({ops::AddLoraBackward{},
               {whole(rows, width), x, a, b, cases.coin() ? whole(rows, depth) : Tensor()},
               within(0)});
  }
  add_mixer_gradients(cases);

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
