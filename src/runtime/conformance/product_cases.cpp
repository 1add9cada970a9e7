// The general product, the fused one, and those of experts.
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
  for (const ScaleStorage storage : {ScaleStorage::powers, ScaleStorage::two_level}) {
    wide.scale_storage = storage;
    formats.push_back(wide);
  }
  // NVFP4's, whose sums 16 bits hold.
  formats.push_back({Family::lookup,
                     4,
                     16,
                     ScaleStorage::fp8,
                     2,
                     {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}});
  // Codebooks on both sides of that limit.
  WeightFormat shared{Family::vectors, 0, 0, ScaleStorage::nibbles, 8};
  for (const int bits : VectorCodes::kBits) {
    shared.bits = bits;
    shared.group = bits % 4 == 0 ? 32 : 16;
    for (std::size_t i = 0; i < 16; ++i)
      shared.codebook[i] =
          static_cast<float>((static_cast<int>(i * 7 % 16) - 7) * (bits % 3 == 0 ? 1 : 7));
    formats.push_back(shared);
  }
  formats.push_back({Family::ternary, TernaryCodes::kBits, 256, {}, 1, {-1, 0, 1, 2}});
  for (const std::int64_t group : {0, 32, 128}) formats.push_back({Family::fp8, 8, group, {}, 256});
  const auto affine = [&](std::int64_t bits, std::int64_t group, ScaleStorage scales,
                          OffsetStorage offsets) {
    formats.push_back({Family::affine, bits, group, scales, 1, {}, offsets});
  };
  affine(1, 128, ScaleStorage::plain, OffsetStorage::plain);
  affine(2, 16, ScaleStorage::two_level, OffsetStorage::shared);
  affine(2, 128, ScaleStorage::plain, OffsetStorage::plain);
  affine(3, 16, ScaleStorage::two_level, OffsetStorage::middle);
  affine(4, 32, ScaleStorage::two_level, OffsetStorage::two_level);
  affine(4, 32, ScaleStorage::plain, OffsetStorage::middle);
  affine(4, 128, ScaleStorage::plain, OffsetStorage::zero_points);
  affine(5, 32, ScaleStorage::plain, OffsetStorage::plain);
  affine(6, 16, ScaleStorage::two_level, OffsetStorage::middle);
  affine(6, 64, ScaleStorage::plain, OffsetStorage::plain);
  affine(8, 0, ScaleStorage::plain, OffsetStorage::zero_points);
  affine(8, 512, ScaleStorage::plain, OffsetStorage::middle);
  return formats;
}

/// One linear layer with random weights.
struct Layer {
  ops::QuantizedMatmul op;
  /// The inputs after x: the bias and the matrix.
  std::vector<Tensor> inputs;
  /// The sizes of the weights in f32, as [output, input]. Where there are offsets, the sum of the
  /// sizes of both terms.
  Tensor weight;
};

std::vector<Tensor> random_matrix(Cases& cases, const WeightFormat& format, const Shape& shape) {
  const DType floats = cases.coin() ? DType::f32 : cases.pick(kFloatTypes);
  // About what makes a weight 1, so that no product leaves the range of f16.
  const std::int64_t code_bits =
      format.family == Family::ternary ? 0 : std::min<std::int64_t>(format.bits, 8);
  const double size = std::ldexp(format.unit, -static_cast<int>(code_bits == 4 ? 2 : code_bits));
  const auto random = [&](const std::optional<TensorType>& type, double deviation) {
    if (!type) return Tensor();
    if (is_floating(type->dtype)) return cases.normal(type->dtype, type->shape, deviation);
    const std::int64_t least = type->dtype == DType::i8 ? -128 : 0;
    return cases.uniform(type->dtype, type->shape, least, least + 255);
  };
  const auto types = ops::storage_types(format, shape, floats);
  const bool two_level =
      format.scale_storage == ScaleStorage::two_level || format.scale_storage == ScaleStorage::fp8;
  MatrixInputs<Tensor> m{random(types.codes, 1),
                         random(types.scales, size),
                         random(types.nested_scales, two_level ? size / 64 : size),
                         random(types.nested_code, 0.3),
                         random(types.nested_offset, two_level ? 1.0 / 64 : 4 * size),
                         random(types.offsets, 1)};
  if (format.scale_storage == ScaleStorage::powers)
    m.scales = cases.uniform(DType::u8, m.scales.shape(), 120, 129);
  // Scales in f32 that 16 bits would hold.
  if (m.scales.defined() && m.scales.dtype() == DType::f32 && cases.coin()) {
    const Tensor narrow = cases.compute(ops::Cast{cases.pick(kFloatTypes)}, {m.scales}).front();
    m.scales = cases.compute(ops::Cast{DType::f32}, {narrow}).front();
  }
  const auto tensors = in_order(m);
  return {tensors.begin(), tensors.end()};
}

/// The next depth that the format takes.
std::int64_t depth_for(const WeightFormat& format, std::int64_t depth) {
  return ceil_div(depth, format.row_multiple()) * format.row_multiple();
}

Layer random_layer(Cases& cases, ops::QuantizedMatmul op, std::int64_t width, std::int64_t depth) {
  op.shape = op.backward ? Shape{depth, width} : Shape{width, depth};
  std::vector<Tensor> inputs{Tensor()};
  for (const Tensor& tensor : random_matrix(cases, op.format, op.shape)) inputs.push_back(tensor);

  // All its rows are the weights. With zeros for codes, they are the offsets.
  const ops::QuantizedEmbedding expand{op.format, op.shape};
  std::vector<Tensor> all = inputs;
  all.front() = Tensor::empty(DType::i32, {op.shape[0]});
  for (std::int64_t i = 0; i < op.shape[0]; ++i) store(all.front(), i, static_cast<double>(i));
  Tensor weight = cases.compute(expand, all).front();
  if (op.format.family == Family::affine) {
    Tensor& codes = all[ops::QuantizedEmbedding::at.matrix.codes];
    codes = Tensor::zeros(codes.dtype(), codes.shape());
    const Tensor offsets = cases.compute(expand, all).front();
    for (std::int64_t i = 0; i < weight.size(); ++i) {
      const double offset = load(offsets, i);
      store(weight, i, std::fabs(load(weight, i) - offset) + std::fabs(offset));
    }
  }
  if (op.backward) weight = cases.compute(ops::Transpose{}, {weight}).front();
  if (cases.coin()) inputs.front() = cases.normal(cases.pick(kFloatTypes), {width});
  return {op, inputs, weight};
}

std::vector<Tensor> inputs_of(const Layer& layer, const Tensor& x) {
  std::vector<Tensor> inputs{x};
  inputs.insert(inputs.end(), layer.inputs.begin(), layer.inputs.end());
  return inputs;
}

constexpr std::array kPrecisions{Precision::exact, Precision::fast, Precision::fastest};

void add_product(Cases& cases, const ops::QuantizedMatmul& op, const Tensor& x,
                 std::int64_t width) {
  const Layer layer = random_layer(cases, op, width, x.shape().columns());
  // As for matmul_4bit, a single bf16 row may be as inexact as with weights in bf16.
  const bool bf16_row = x.dtype() == DType::bf16 && x.shape().rows() == 1;
  cases.add({layer.op, inputs_of(layer, x),
             product_slack(x, layer.weight, op.precision, bf16_row ? 0x1p-9 : kProductError)});
}

void add_embedding(Cases& cases, const WeightFormat& format, Precision precision) {
  const std::int64_t depth = depth_for(format, cases.pick(std::array{30, 352}));
  const Layer layer = random_layer(cases, {format}, 70, depth);
  std::vector<Tensor> inputs = layer.inputs;
  const Tensor ids = inputs.front() =
      cases.uniform(cases.coin() ? DType::i32 : DType::i64, {9}, 0, 69);
  // What a product with a row of the identity may be off by.
  const auto slack = [=](std::size_t, std::int64_t i, double expected) {
    Tensor unit = Tensor::zeros(DType::f32, {1, depth});
    store(unit, i % depth, 1);
    return product_slack(unit, layer.weight, precision)(0, ops::index_at(ids, i / depth), expected);
  };
  cases.add({ops::QuantizedEmbedding{format, layer.op.shape, precision}, inputs, slack});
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
    WeightFormat format = cases.pick(formats);
    while (depth_for(format, size.depth) != size.depth) format = cases.pick(formats);
    const Layer layer =
        random_layer(cases, {format, {}, cases.pick(kPrecisions)}, width, size.depth);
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

/// Some slots name experts that are not in the stack.
void add_routed(Cases& cases, const WeightFormat& format, std::int64_t rows, std::int64_t count) {
  const std::int64_t width = cases.pick(std::array{5, 70, 64});
  const std::int64_t depth = depth_for(format, cases.pick(std::array{30, 128}));
  const std::int64_t slots = cases.pick(std::array{1, 3});
  const Layer layer =
      random_layer(cases, {format, {}, cases.pick(kPrecisions)}, count * width, depth);
  const ops::RoutedMatmul op{format, layer.op.shape, layer.op.precision, cases.coin() ? 0 : 2,
                             count};
  const bool shared = cases.coin();
  const Tensor x =
      cases.normal(DType::f32, shared ? Shape{rows, depth} : Shape{rows, slots, depth});
  const Tensor experts = cases.uniform(DType::i32, {rows, slots}, -1, op.first + count);
  std::vector<Tensor> inputs = inputs_of(layer, x);
  inputs.insert(inputs.begin() + 1, experts);
  const Slack of_stack = product_slack(x, layer.weight, op.precision);
  cases.add({op, inputs, [=](std::size_t, std::int64_t i, double expected) {
               const std::int64_t expert = ops::index_at(experts, i / width);
               const std::int64_t row = i / width / (shared ? slots : 1);
               const std::int64_t place = (row * count + expert - op.first) * width + i % width;
               return op.has(expert) ? of_stack(0, place, expected) : 0;
             }});
}

/// Each expert's matrix has `depth` rows.
void add_routed_backward(Cases& cases, const WeightFormat& format, std::int64_t rows,
                         std::int64_t depth) {
  constexpr std::int64_t kCount = 3;
  const std::int64_t width = depth_for(format, 70);
  const Precision precision = cases.coin() ? Precision::exact : Precision::fast;
  Layer layer = random_layer(cases, {.format = format, .backward = true}, width, kCount * depth);
  layer.inputs.front() = Tensor();
  const Tensor x = cases.normal(DType::f32, {rows, 2, depth});
  const Tensor experts = cases.uniform(DType::i32, {rows, 2}, -1, kCount - 1);
  std::vector<Slack> slacks;
  for (std::int64_t expert = 0; expert < kCount; ++expert) {
    const Tensor own = cases.compute(ops::Slice{expert * depth, depth}, {layer.weight}).front();
    slacks.push_back(product_slack(x, own, precision));
  }
  std::vector<Tensor> inputs = inputs_of(layer, x);
  inputs.insert(inputs.begin() + 1, experts);
  cases.add({ops::RoutedMatmul{format, layer.op.shape, precision, 0, kCount, 0, /*backward=*/true},
             inputs, [=](std::size_t, std::int64_t i, double expected) {
               const std::int64_t expert = ops::index_at(experts, i / width);
               return expert < 0 ? 0 : slacks[static_cast<std::size_t>(expert)](0, i, expected);
             }});
}

void add_choosing_and_mixing(Cases& cases) {
  for (const std::int64_t rows : {0, 1, 70}) {
    for (const auto& [all, slots] : {std::pair{1, 1}, {5, 5}, {37, 3}, {256, 8}}) {
      // Whole numbers make ties.
      const Tensor scores = cases.coin() ? cases.normal(DType::f32, {rows, all}, 2)
                                         : cases.uniform(DType::f32, {rows, all}, -3, 3);
      if (rows > 1) store(scores, 2 * all - 1, NAN);
      for (const bool renormalize : {false, true}) {
        cases.add({ops::ChooseExperts{slots, renormalize},
                   {scores, cases.coin() ? cases.normal(DType::f32, {all}) : Tensor()},
                   within(64 * kEpsilon)});
        const std::int64_t groups = all == 256 ? cases.pick(std::array{2, 8, 64}) : 0;
        const Tensor shares = cases.uniform(DType::f32, {rows, all}, 1, 9);
        cases.add({ops::ChooseExperts{slots, renormalize, 0.5F, groups, groups / 2},
                   {scores, Tensor(), groups == 0 || cases.coin() ? shares : Tensor()},
                   within(64 * kEpsilon)});
      }
      cases.add({ops::MixExperts{},
                 {cases.normal(DType::f32, {rows, slots, all}),
                  cases.normal(DType::f32, {rows, slots}, 0.1)},
                 within(0, 16 * kEpsilon)});
    }
  }
}

}  // namespace

void add_product_cases(Cases& cases) {
  const std::vector<WeightFormat> formats = formats_to_try();
  for (const WeightFormat& format : formats) {
    for (int i = 0; i < 4; ++i) {
      const bool backward = i == 0;
      auto [rows, width, depth] = cases.pick(kProductShapes);
      std::int64_t& columns = backward ? width : depth;
      columns = depth_for(format, columns);
      const Tensor x = cases.normal(cases.pick(kFloatTypes), {rows, depth});
      add_product(cases,
                  {format, {}, backward ? Precision::exact : cases.pick(kPrecisions), backward}, x,
                  width);
    }
    // A whole span of bricks and a part of one, for one row and for many.
    for (const Precision precision : kPrecisions) {
      add_product(cases, {format, {}, precision},
                  cases.normal(DType::f32, {14, depth_for(format, 352)}), 70);
      add_embedding(cases, format, precision);
    }
    const Tensor hard = hard_blocks(cases, DType::f32);
    if (depth_for(format, hard.shape().columns()) != hard.shape().columns()) continue;
    for (const Precision precision : {Precision::fast, Precision::fastest})
      add_product(cases, {format, {}, precision}, hard, 9);
  }
  for (const auto& [rows, width, depth] : kProductShapes) {
    add_product(cases,
                {.precision = Precision::fast, .backward = cases.coin(), .rounds_floats = true},
                cases.normal(cases.pick(kFloatTypes), {rows, depth}), width);
  }
  for (const WeightFormat& format : formats) {
    add_product(cases,
                {format, {}, Precision::fast, /*backward=*/true, false, /*rounds_floats=*/true},
                cases.normal(DType::f32, {5, 130}), depth_for(format, 96));
  }
  for (const ProductShape& size : kProductShapes) {
    for (const std::size_t count : {1U, 2U, 2U, 3U}) add_fused(cases, formats, size, count);
  }
  for (const WeightFormat& format : formats)
    add_routed(cases, format, cases.pick(std::array{1, 2, 19}), cases.pick(std::array{1, 4}));
  add_routed(cases, formats.front(), 0, 3);
  add_routed(cases, formats.back(), 1700, 1);
  add_choosing_and_mixing(cases);
  for (const WeightFormat& format : formats) add_routed_backward(cases, format, 4, 70);
  add_routed_backward(cases, formats.back(), 400, 70);
  add_routed_backward(cases, formats.back(), 3, 2100);
}

}  // namespace anybit::conformance
