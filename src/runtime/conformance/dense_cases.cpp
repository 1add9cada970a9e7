#include <cmath>
#include <numeric>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

void add_products(Cases& cases, DType dtype) {
  for (const auto [rows, width, depth] : kProductShapes) {
    const Tensor x = cases.normal(cases.pick(kFloatTypes), {rows, depth});
    const Tensor weight = cases.normal(dtype, {width, depth});
    const Tensor bias = cases.coin() ? cases.normal(x.dtype(), {width}) : Tensor();
    cases.add({ops::QuantizedMatmul{.shape = weight.shape()},
               {x, bias, weight},
               product_slack(x, weight, Precision::exact)});

    const Tensor a = cases.normal(dtype, {rows, depth});
    cases.add({ops::Matmul{},
               {a, cases.compute(ops::Transpose{}, {weight})[0]},
               product_slack(a, weight, Precision::exact)});
  }
  for (const Shape& shape : {Shape{70}, Shape{2, 3, 70}}) {
    const Tensor x = cases.normal(dtype, shape);
    const Tensor weight = cases.normal(dtype, {9, 70});
    store(x, x.size() - 1, shape.rank() == 1 ? 0 : NAN);  // Only the last row may turn NaN.
    cases.add({ops::QuantizedMatmul{.shape = weight.shape()},
               {x, {}, weight},
               product_slack(x, weight, Precision::exact)});
  }
  for (const std::int64_t size : {0, 1, 7, 64, 100003}) {
    const Tensor a = cases.normal(dtype, {size});
    const Tensor b = cases.normal(dtype, {size});
    cases.add({ops::Matmul{}, {a, b}, product_slack(a, b.reshape({1, size}), Precision::exact)});
  }
}

void add_lora_cases(Cases& cases) {
  for (const auto [rows, width, depth] : kProductShapes) {
    const std::int64_t count = cases.pick(std::array{1, 3});
    const std::int64_t rank = cases.pick(std::array{1, 8, 70});
    const auto floats = [&](const Shape& shape, std::int64_t terms) {
      return cases.normal(DType::f32, shape, 1 / std::sqrt(static_cast<double>(terms + 1)));
    };
    cases.add({ops::AddLora{},
               {floats({rows, width}, 0), floats({rows, depth}, 0),
                cases.uniform(DType::i32, {rows}, 0, count), floats({count, rank, depth}, depth),
                floats({count, width, rank}, rank)},
               // The sizes of a product's terms add up to about the root of their number.
               within(0, 4 * kProductError * (std::sqrt(depth) + std::sqrt(rank)))});
  }
}

}  // namespace

void add_dense_cases(Cases& cases) {
  add_lora_cases(cases);
  for (const DType dtype : kFloatTypes) {
    add_products(cases, dtype);
    for (const Shape& ids : {Shape{0}, Shape{}, Shape{1}, Shape{2, 3}, Shape{700}}) {
      const Tensor table = cases.normal(dtype, {13, cases.pick(std::array{1, 16, 37})});
      cases.add({ops::Embedding{cases.pick(kFloatTypes)},
                 {table, cases.uniform(cases.coin() ? DType::i32 : DType::i64, ids, 0, 12)}});
    }
  }
  for (const DType dtype : {DType::u8, DType::bf16, DType::f32, DType::i64}) {
    for (const Shape& shape :
         {Shape{0, 3}, Shape{3, 0}, Shape{1, 1}, Shape{17, 5}, Shape{131, 300}}) {
      const Tensor x = cases.normal(dtype, shape, 100);
      cases.add({ops::Transpose{}, {x}});
      cases.add({ops::Reshape{{1, shape[1]}}, {x}});
      cases.add({ops::Slice{shape[1] / 3, (shape[1] + 1) / 2}, {x}});
      // Neighbours, from before the first column to past the last.
      std::vector<std::int32_t> run(static_cast<std::size_t>(shape[1] + 70));
      std::iota(run.begin(), run.end(), -21);
      cases.add({ops::GatherColumns{}, {x, Tensor::from(run)}});
      cases.add(
          {ops::GatherColumns{}, {x, cases.uniform(DType::i32, {shape[1] + 3}, -1, shape[1])}});
    }
  }
}

}  // namespace anybit::conformance
