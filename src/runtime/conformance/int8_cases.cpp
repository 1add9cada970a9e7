#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

Tensor maybe_bias(Cases& cases, std::int64_t width) {
  return cases.coin() ? cases.normal(cases.pick(kFloatTypes), {width}) : Tensor();
}

void add_weight_only(Cases& cases, const Tensor& x, std::int64_t width, Precision precision,
                     bool backward = false) {
  const std::int64_t depth = x.shape().columns();
  const Tensor original =
      cases.normal(x.dtype(), backward ? Shape{depth, width} : Shape{width, depth});
  const bool in_blocks = cases.coin();
  const ops::Op quantize =
      in_blocks ? ops::Op(ops::QuantizeBlockInt8{}) : ops::Int8VectorwiseQuant{};
  cases.add({quantize, {original}});
  const std::vector<Tensor> stored = cases.compute(quantize, {original});
  const Tensor weight = backward ? cases.compute(ops::Transpose{}, {original})[0] : original;
  const WeightFormat format = ops::int8_format(in_blocks ? ops::kInt8Block : 0);
  cases.add({ops::QuantizedMatmul{format, original.shape(), precision, backward},
             {x, maybe_bias(cases, width), stored[0], stored[1]},
             product_slack(x, weight, precision)});
}

/// Every op of LLM.int8, each on the outputs of those before it.
void add_pipeline(Cases& cases, const Tensor& x, std::int64_t width, float threshold) {
  const DType dtype = x.dtype();
  cases.add({ops::Int8VectorwiseQuant{threshold}, {x}});
  cases.add({ops::Int8DoubleQuant{threshold}, {x}});
  const std::vector<Tensor> a = cases.compute(ops::Int8VectorwiseQuant{threshold}, {x});
  cases.add({ops::Int8VectorwiseDequant{dtype}, {a[0], a[1]}, within(4 * kEpsilon)});

  const Tensor weight = cases.normal(DType::f32, {width, x.shape().columns()});
  const std::vector<Tensor> b = cases.compute(ops::Int8VectorwiseQuant{}, {weight});
  cases.add({ops::Int8Matmul{}, {a[0], b[0]}});
  const Tensor products = cases.compute(ops::Int8Matmul{}, {a[0], b[0]})[0];
  const Tensor bias = maybe_bias(cases, width);
  const Slack slack = product_slack(x, weight, Precision::exact);
  cases.add({ops::Int8MmDequant{dtype}, {products, bias, a[1], b[1]}, slack});
  cases.add({ops::Int8ScaledMatmul{dtype}, {a[0], bias, b[0], b[1], a[1]}, slack});
  cases.add({ops::Int8MixedMatmul{}, {a[0], bias, b[0], b[1], a[1], x, a[2]}, slack});
}

}  // namespace

void add_int8_cases(Cases& cases) {
  for (const DType dtype : kFloatTypes) {
    for (const auto [rows, width, depth] : kProductShapes) {
      const Tensor x = cases.normal(dtype, {rows, depth});
      cases.add({ops::QuantizeInt5{}, {x}});
      add_weight_only(cases, x, width, Precision::exact);
      add_weight_only(cases, x, width, Precision::fast);
      add_weight_only(cases, x, width, Precision::exact, /*backward=*/true);
      add_pipeline(cases, x, width, dtype == DType::f16 ? 0 : 2.5F);
    }
    add_pipeline(cases, cases.normal(dtype, {2, 3, 70}), 5, 2);
    add_pipeline(cases, cases.normal(dtype, {70}), 5, 2);

    const Tensor hard = hard_blocks(cases, dtype);
    cases.add({ops::QuantizeBlockInt8{}, {hard}});
    cases.add({ops::QuantizeInt5{}, {hard}});
    add_weight_only(cases, hard, 9, Precision::fast);
    // In f16, an error within its bound can decide whether these overflow.
    if (hard.dtype() != DType::f16) add_weight_only(cases, hard, 9, Precision::fastest);
    for (const float threshold : {0.0F, 2e4F}) add_pipeline(cases, hard, 9, threshold);
  }
  // The largest codes, in the longest sums that are allowed.
  for (const auto& [a, b] : {std::pair{127, 127}, {127, -127}, {-128, -128}, {-128, 127}}) {
    cases.add({ops::Int8Matmul{},
               {cases.uniform(DType::i8, {2, 131071}, a, a),
                cases.uniform(DType::i8, {1, 131071}, b, b)}});
  }
  const Tensor too_long = cases.uniform(DType::i8, {1, 140000}, -128, -128);
  const Tensor one = Cases::values(DType::f32, {1});
  cases.add({ops::Int8ScaledMatmul{DType::f32},
             {too_long, {}, too_long, one, one},
             within(8 * kEpsilon)});
  cases.add({ops::Int8Matmul{},
             {cases.uniform(DType::i8, {3, 200}, -128, 127),
              cases.uniform(DType::i8, {70, 200}, -128, 127)}});
}

}  // namespace anybit::conformance
