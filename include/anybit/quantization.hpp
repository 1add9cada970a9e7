// The quantization ops as free functions over Tensor. docs/ops.md has each contract, and
// docs/formats.md the layouts. An optional input is left out by passing `Tensor()`.
#pragma once

#include <cstdint>

#include "anybit/core/tensor.hpp"
#include "anybit/ops/op.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// A tensor in 4 bits, as bitsandbytes stores it.
struct Quantized4Bit {
  Tensor packed;
  Tensor absmax;
  Shape shape;
  DType dtype = DType::f32;
  Quant4 type = Quant4::nf4;
  std::int64_t blocksize = 64;
  /// With double quantization only; then `absmax` is u8.
  Tensor nested_absmax;
  Tensor nested_code;
  Tensor nested_offset;
};

Quantized4Bit quantize_4bit(const Tensor& x, Quant4 type = Quant4::nf4, std::int64_t blocksize = 64,
                            bool double_quant = false);
Tensor dequantize_4bit(const Quantized4Bit& weight);
/// x · weightᵀ + bias
Tensor matmul_4bit(const Tensor& x, const Quantized4Bit& weight, const Tensor& bias = {},
                   Precision precision = Precision::exact);
/// grad · weight
Tensor matmul_4bit_backward(const Tensor& grad, const Quantized4Bit& weight);

/// A tensor in blockwise 8 bits.
struct QuantizedBlockwise {
  Tensor codes;
  Tensor absmax;
  Tensor code;
  std::int64_t blocksize = 4096;
  DType dtype = DType::f32;
};

/// `code` is any codebook of 256 entries; by default `dynamic_codebook()`.
QuantizedBlockwise quantize_blockwise(const Tensor& x, const Tensor& code = {},
                                      std::int64_t blocksize = 4096);
Tensor dequantize_blockwise(const QuantizedBlockwise& x);

/// A matrix in int8 with one absmax per row.
struct QuantizedInt8 {
  Tensor codes;
  Tensor absmax;
  /// i64: the columns that hold an outlier, and are zero in `codes`.
  Tensor outlier_columns;
};

struct DoubleQuantizedInt8 {
  QuantizedInt8 rows;
  /// The same matrix with one absmax per column.
  Tensor column_codes;
  Tensor column_absmax;
};

QuantizedInt8 int8_vectorwise_quant(const Tensor& x, float threshold = 0);
DoubleQuantizedInt8 int8_double_quant(const Tensor& x, float threshold = 0);
Tensor int8_vectorwise_dequant(const QuantizedInt8& x, DType dtype = DType::f32);
/// a · bᵀ in i32
Tensor int8_matmul(const Tensor& a, const Tensor& b);
Tensor int8_mm_dequant(const Tensor& products, const Tensor& a_absmax, const Tensor& b_absmax,
                       const Tensor& bias = {}, DType dtype = DType::f16);
Tensor int8_scaled_matmul(const QuantizedInt8& a, const QuantizedInt8& b, const Tensor& bias = {},
                          DType dtype = DType::f16);
/// LLM.int8. `a` is x, quantized with a threshold.
Tensor int8_mixed_matmul(const Tensor& x, const QuantizedInt8& a, const QuantizedInt8& b,
                         const Tensor& bias = {});
/// x · weightᵀ + bias, and grad · weight, with only the weight in 8 bits.
Tensor matmul_8bit(const Tensor& x, const QuantizedInt8& weight, const Tensor& bias = {},
                   Precision precision = Precision::exact);
Tensor matmul_8bit_backward(const Tensor& grad, const QuantizedInt8& weight);

}  // namespace anybit
#pragma GCC visibility pop
