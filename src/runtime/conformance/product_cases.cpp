// The general product, and the fused one.
#include <algorithm>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

/// Every family, with each length of group that a kernel might treat in its own way.
std::vector<WeightFormat> formats_to_try() {
  std::vector<WeightFormat> formats{WeightFormat{}};
  for (const std::int64_t group : {0, 16, 32, 64, 256}) formats.push_back(ops::int8_format(group));
  formats.push_back({Family::bytes, 8, 32, ScaleStorage::nested});
  for (const Quant4 type : quant4_types()) {
    for (const std::int64_t group : {32, 64, 128})
      formats.push_back(format_of(type, group, group == 128));
  }
  // A codebook that nobody knows, whose entries are not within ±1.
  WeightFormat wide{Family::lookup, 4, 32, ScaleStorage::plain, 100};
  for (std::size_t i = 0; i < 16; ++i) wide.codebook[i] = static_cast<float>(i * i) / 2 - 40;
  formats.push_back(wide);
  return formats;
}

/// One linear layer with random weights.
struct Layer {
  ops::QuantizedMatmul op;
  /// The inputs after x: the bias and the matrix.
  std::vector<Tensor> inputs;
  /// The weights in f32, as [output, input].
  Tensor weight;
};

std::vector<Tensor> random_matrix(Cases& cases, const WeightFormat& format, const Shape& shape) {
  if (format.family == Family::floats)
    return {cases.normal(cases.pick(kFloatTypes), shape), {}, {}, {}, {}};
  const Tensor codes = format.family == Family::bytes
                           ? cases.uniform(DType::i8, shape, -128, 127)
                           : cases.uniform(DType::u8, {ceil_div(shape.size(), 2)}, 0, 255);
  const std::int64_t groups = GroupIndex(format, shape[1]).count(shape[0]);
  if (format.scale_storage == ScaleStorage::plain)
    return {codes,
            cases.normal(cases.coin() ? DType::f32 : cases.pick(kFloatTypes), {groups}),
            {},
            {},
            {}};
  const double size = format.family == Family::bytes ? 0.003 : 0.3;
  return {codes, cases.uniform(DType::u8, {groups}, 0, 255),
          cases.normal(DType::f32, {ceil_div(groups, kNestedBlock)}, size),
          cases.normal(DType::f32, {256}, 0.3), Cases::values(DType::f32, {4 * size})};
}

Layer random_layer(Cases& cases, ops::QuantizedMatmul op, std::int64_t width, std::int64_t depth) {
  op.shape = op.backward ? Shape{depth, width} : Shape{width, depth};
  std::vector<Tensor> inputs{Tensor()};
  for (const Tensor& tensor : random_matrix(cases, op.format, op.shape)) inputs.push_back(tensor);

  // The product with the identity, the other way round, gives the weights.
  ops::QuantizedMatmul expand = op;
  expand.backward = !op.backward;
  std::vector<Tensor> all{Tensor::zeros(DType::f32, {width, width})};
  for (std::int64_t i = 0; i < width; ++i) store(all.front(), i * width + i, 1);
  all.insert(all.end(), inputs.begin(), inputs.end());
  if (cases.coin()) inputs.front() = cases.normal(cases.pick(kFloatTypes), {width});
  return {op, inputs, cases.compute(expand, all).front()};
}

std::vector<Tensor> inputs_of(const Layer& layer, const Tensor& x) {
  std::vector<Tensor> inputs{x};
  inputs.insert(inputs.end(), layer.inputs.begin(), layer.inputs.end());
  return inputs;
}

Precision any_precision(Cases& cases) { return cases.coin() ? Precision::exact : Precision::fast; }

void add_product(Cases& cases, const ops::QuantizedMatmul& op, const Tensor& x,
                 std::int64_t width) {
  const Layer layer = random_layer(cases, op, width, x.shape().columns());
  // As for matmul_4bit, a single bf16 row may be as inexact as with weights in bf16.
  const bool bf16_row = x.dtype() == DType::bf16 && x.shape().rows() == 1;
  cases.add({layer.op, inputs_of(layer, x),
             product_slack(x, layer.weight, op.precision, bf16_row ? 0x1p-9 : kProductError)});
}

void add_fused(Cases& cases, const std::vector<WeightFormat>& formats, const ProductShape& size,
               std::size_t count) {
  using Fused = ops::FusedLinear;
  Fused op{.norm = cases.pick(std::array{Norm::none, Norm::rms, Norm::layer}),
           .activation = static_cast<Activation>(cases.pick(std::array{0, 1, 2, 3, 4})),
           .gated = count == 2 && cases.coin()};
  const Tensor x = cases.normal(DType::f32, {size.rows, size.depth}, 2);
  const Tensor norm_weight =
      op.norm == Norm::none ? Tensor() : cases.normal(DType::f32, {size.depth});
  const Tensor norm_bias =
      op.norm == Norm::layer && cases.coin() ? cases.normal(DType::f32, {size.depth}) : Tensor();
  const Tensor residual =
      cases.coin() ? cases.normal(DType::f32, {size.rows, size.width}) : Tensor();
  Tensor h = x;
  if (op.norm == Norm::rms) h = cases.compute(ops::RmsNorm{}, {x, norm_weight}).front();
  if (op.norm == Norm::layer)
    h = cases.compute(ops::LayerNorm{}, {x, norm_weight, norm_bias}).front();

  std::vector<Tensor> inputs{x, norm_weight, norm_bias, residual};
  std::vector<Tensor> y;
  std::vector<Slack> slacks;
  for (std::size_t i = 0; i < count; ++i) {
    const std::int64_t width =
        op.gated ? size.width : size.width + 9 * static_cast<std::int64_t>(i);
    const Layer layer =
        random_layer(cases, {cases.pick(formats), {}, any_precision(cases)}, width, size.depth);
    op.layers[i] = layer.op;
    inputs.insert(inputs.end(), layer.inputs.begin(), layer.inputs.end());
    y.push_back(cases.compute(layer.op, inputs_of(layer, h)).front());
    // The product's own error, and that of the norm in each of its terms.
    slacks.push_back(
        product_slack(h, layer.weight, layer.op.precision, kProductError + 48 * kEpsilon));
  }
  cases.add(
      {op, inputs, [=, gated = op.gated](std::size_t result, std::int64_t i, double expected) {
         const auto error = [&](std::size_t layer) {
           return slacks[layer](0, i, load(y[layer], i));
         };
         if (result > 0) return error(result);
         // No activation is larger than its input, or steeper than 1.2.
         const double size0 = std::fabs(load(y[0], i));
         const double first = 1.2 * error(0) + 16 * kEpsilon * size0;
         const double own =
             gated ? first * (std::fabs(load(y[1], i)) + error(1)) + size0 * error(1) : first;
         return own + kEpsilon * std::fabs(expected);
       }});
}

}  // namespace

void add_product_cases(Cases& cases) {
  const std::vector<WeightFormat> formats = formats_to_try();
  for (const WeightFormat& format : formats) {
    for (int i = 0; i < 4; ++i) {
      const auto [rows, width, depth] = cases.pick(kProductShapes);
      const Tensor x = cases.normal(cases.pick(kFloatTypes), {rows, depth});
      add_product(cases, {format, {}, i == 0 ? Precision::exact : any_precision(cases), i == 0}, x,
                  width);
    }
    // Whole runs of bricks and a half one, for one row and for many.
    for (const Precision precision : {Precision::exact, Precision::fast})
      add_product(cases, {format, {}, precision}, cases.normal(DType::f32, {14, 352}), 70);
    add_product(cases, {format, {}, Precision::fast}, hard_blocks(cases, DType::f32), 9);
  }
  for (const ProductShape& size : kProductShapes) {
    for (const std::size_t count : {1U, 2U, 2U, 3U}) add_fused(cases, formats, size, count);
  }
}

}  // namespace anybit::conformance
