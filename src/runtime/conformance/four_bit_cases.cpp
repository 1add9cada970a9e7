#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

/// The inputs that describe a 4-bit tensor, plain or doubly quantized.
std::vector<Tensor> stored_4bit(Cases& cases, const Shape& shape, Quant4 type,
                                std::int64_t blocksize) {
  std::vector<Tensor> stored =
      cases.compute(ops::Quantize4Bit{type, blocksize}, {cases.normal(DType::f32, shape)});
  if (cases.coin()) return stored;
  const std::int64_t blocks = stored[1].size();
  return {stored[0], cases.uniform(DType::u8, {blocks}, 0, 255),
          cases.normal(DType::f32, {ceil_div(blocks, kNestedBlock)}, 0.3),
          cases.normal(DType::f32, {256}, 0.3), Cases::values(DType::f32, {1.5})};
}

void add_round_trips(Cases& cases, DType dtype) {
  for (const Quant4 type : quant4_types()) {
    for (const Shape& shape :
         {Shape{0}, Shape{}, Shape{2}, Shape{65}, Shape{7, 9}, Shape{4095}, Shape{3, 7001}}) {
      const std::int64_t blocksize = shape.size() < 100 ? 64 : cases.pick(kBlocksizes);
      cases.add({ops::Quantize4Bit{type, blocksize}, {cases.normal(dtype, shape)}});
      cases.add({ops::Dequantize4Bit{type, blocksize, shape, dtype},
                 stored_4bit(cases, shape, type, blocksize)});
    }
    cases.add({ops::Quantize4Bit{type}, {hard_blocks(cases, dtype)}});
  }
  for (const std::int64_t blocksize : kBlocksizes) {
    const Quant4 type = cases.pick(quant4_types());
    const Shape shape{9001};
    cases.add({ops::Quantize4Bit{type, blocksize}, {cases.normal(dtype, shape)}});
    cases.add({ops::Dequantize4Bit{type, blocksize, shape, dtype},
               stored_4bit(cases, shape, type, blocksize)});
  }
}

struct Product4Bit {
  Quant4 type = Quant4::nf4;
  std::int64_t blocksize = 64;
  Precision precision = Precision::exact;
  bool backward = false;
  bool bf16_codebook = false;
};

void add_4bit_product(Cases& cases, const Tensor& x, std::int64_t width, const Product4Bit& op) {
  const std::int64_t depth = x.shape().columns();
  const Shape shape = op.backward ? Shape{depth, width} : Shape{width, depth};
  const std::vector<Tensor> stored = stored_4bit(cases, shape, op.type, op.blocksize);
  Tensor weight = cases.compute(ops::Dequantize4Bit{op.type, op.blocksize, shape}, stored)[0];
  if (op.backward) weight = cases.compute(ops::Transpose{}, {weight})[0];
  std::vector<Tensor> inputs{x, cases.coin() ? cases.normal(x.dtype(), {width}) : Tensor()};
  inputs.insert(inputs.end(), stored.begin(), stored.end());
  // `exact` lets a single bf16 row be as inexact as a product with weights in bf16.
  const bool bf16_row = x.dtype() == DType::bf16 && x.shape().rows() == 1 && !op.backward;
  const double error = op.bf16_codebook ? 0x1p-8 : bf16_row ? 0x1p-9 : kProductError;
  const WeightFormat format = format_of(op.type, op.blocksize, stored.size() > 2);
  cases.add({ops::QuantizedMatmul{format, shape, op.precision, op.backward, op.bf16_codebook},
             inputs, product_slack(x, weight, op.precision, error)});
}

/// Sums at their limit: every activation and every weight at its largest, all of one sign.
void add_saturated_product(Cases& cases, DType dtype) {
  const Tensor x = cases.uniform(dtype, {3, 128}, -3, -3);
  const Tensor weight = cases.uniform(DType::f32, {5, 128}, -2, -2);
  const std::vector<Tensor> stored = cases.compute(ops::Quantize4Bit{}, {weight});
  cases.add({ops::QuantizedMatmul{format_of(Quant4::nf4, 64), weight.shape(), Precision::fast},
             {x, {}, stored[0], stored[1]},
             product_slack(x, weight, Precision::fast)});
}

}  // namespace

void add_four_bit_cases(Cases& cases) {
  for (const DType dtype : kFloatTypes) {
    add_round_trips(cases, dtype);
    for (const auto [rows, width, depth] : kProductShapes) {
      const Tensor x = cases.normal(dtype, {rows, depth});
      const auto blocksize = [&] { return dtype == DType::f32 ? 64 : cases.pick(kBlocksizes); };
      add_4bit_product(cases, x, width,
                       {cases.pick(quant4_types()), blocksize(), Precision::exact});
      add_4bit_product(cases, x, width, {cases.pick(quant4_types()), blocksize(), Precision::fast});
      add_4bit_product(
          cases, x, width,
          {cases.pick(quant4_types()), blocksize(), Precision::exact, /*backward=*/true});
    }
    // An integer route must keep a NaN or an infinity, and keep it to its own row.
    const Tensor hard = hard_blocks(cases, dtype);
    add_4bit_product(cases, hard, 9, {.precision = Precision::exact});
    add_4bit_product(cases, hard, 9, {.precision = Precision::fast});
    // In f16, an error within its bound can decide whether these overflow.
    if (hard.dtype() != DType::f16)
      add_4bit_product(cases, hard, 9, {.precision = Precision::fastest});
    for (std::int64_t row = 0; row < hard.shape()[0]; ++row)
      add_4bit_product(cases, hard.slice(row, 1), 9, {});
    add_4bit_product(cases, cases.normal(dtype, {576}), 200, {});
    add_saturated_product(cases, dtype);
  }
  for (const auto [rows, width, depth] : kProductShapes) {
    add_4bit_product(cases, cases.normal(DType::bf16, {rows, depth}), width,
                     {.type = cases.pick(quant4_types()), .bf16_codebook = true});
  }
  add_4bit_product(cases, hard_blocks(cases, DType::bf16), 9, {.bf16_codebook = true});
}

}  // namespace anybit::conformance
