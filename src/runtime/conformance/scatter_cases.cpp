#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

/// Whole numbers, so that a float sum is exact in any order. Integers fill their bits, and wrap.
Tensor numbers(Cases& cases, DType dtype, const Shape& shape) {
  if (dtype == DType::f32) return cases.uniform(dtype, shape, -100, 100);
  const Tensor bytes = cases.uniform(DType::u8, {shape.size() * size_of(dtype)}, 0, 255);
  return bytes.part(0, {dtype, shape});
}

}  // namespace

void add_scatter_cases(Cases& cases) {
  using enum Reduction;
  const std::array<std::pair<Shape, std::int64_t>, 6> sizes{
      {{{0}, 0}, {{3}, 0}, {{2, 0}, 4}, {{1}, 1}, {{40, 3, 11}, 29}, {{3}, 50001}}};
  for (const DType dtype : {DType::f32, DType::i32, DType::i64}) {
    for (const Reduction reduction : {sum, min, max, bit_and, bit_or, bit_xor}) {
      if (dtype == DType::f32 && reduction > max) continue;
      for (const auto& [shape, updates] : sizes) {
        const DType index = cases.coin() ? DType::i32 : DType::i64;
        cases.add({ops::ScatterReduce{reduction},
                   {numbers(cases, dtype, shape), cases.uniform(index, {updates}, 0, shape[0] - 1),
                    numbers(cases, dtype, shape.with(0, updates))}});
      }
    }
  }
  for (const Reduction reduction : {sum, min, max}) {
    cases.add({ops::ScatterReduce{reduction},
               {Cases::values(DType::f32, {NAN, 1, 1, 0.1, -2}),
                Cases::values(DType::i32, {0, 1, 1, 2, 3, 4}),
                Cases::values(DType::f32, {1, NAN, 2, HUGE_VAL, 0.7, -HUGE_VAL})}});
  }
}

}  // namespace anybit::conformance
