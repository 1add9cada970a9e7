#include "anybit/quantization.hpp"

#include <algorithm>

#include "anybit/ops/double_quant.hpp"
#include "api/call.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

Tensor product_4bit(const Tensor& x, const Quantized4Bit& w, const Tensor& bias,
                    Precision precision, bool backward) {
  const WeightFormat format = format_of(w.type, w.blocksize, w.nested_absmax.defined());
  if (w.absmax.defined() && !w.nested_absmax.defined() && w.blocksize > 0) {
    const TensorType type = w.absmax.type();  // The op would call it by another name.
    ops::Operand{"absmax", &type}.expect_flat(DType::f32, ceil_div(w.shape.size(), w.blocksize));
  }
  return call(ops::QuantizedMatmul{format, w.shape, precision, backward},
              {x, bias, w.packed, w.absmax, w.nested_absmax, w.nested_code, w.nested_offset})[0];
}

/// The first three outputs of either int8 quantizer, without the padding of the outlier columns.
QuantizedInt8 by_rows(const std::vector<Tensor>& outputs) {
  const Tensor on_host = outputs[2].to(nullptr);
  const std::span<std::int64_t> columns = on_host.span<std::int64_t>();
  return {outputs[0], outputs[1],
          outputs[2].slice(0, std::find(columns.begin(), columns.end(), -1) - columns.begin())};
}

/// The codes of a matrix whose outliers the op would have no way to get back.
const Tensor& all_codes(const char* op, const char* name, const QuantizedInt8& x) {
  if (x.outlier_columns.defined() && x.outlier_columns.size() > 0) {
    throw InvalidArgument(concat(
        op, ": ", name, " lacks its outlier columns, but must be quantized without a threshold"));
  }
  return x.codes;
}

}  // namespace

Quantized4Bit quantize_4bit(const Tensor& x, Quant4 type, std::int64_t blocksize,
                            bool double_quant) {
  const std::vector<Tensor> stored = call(ops::Quantize4Bit{type, blocksize}, {x});
  if (!double_quant) return {stored[0], stored[1], x.shape(), x.dtype(), type, blocksize};
  const std::vector<Tensor> in = ops::double_quantize(
      stored, dynamic_codebook(), [](const ops::Op& op, const std::vector<Tensor>& inputs) {
        return default_registry().run(op, inputs);
      });
  const auto [packed, absmax, nested_absmax, code, offset] =
      ops::named_inputs<ops::Dequantize4Bit>(in);
  return {packed, absmax, x.shape(), x.dtype(), type, blocksize, nested_absmax, code, offset};
}

Tensor dequantize_4bit(const Quantized4Bit& weight) {
  const Quantized4Bit& w = weight;
  return call(ops::Dequantize4Bit{w.type, w.blocksize, w.shape, w.dtype},
              {w.packed, w.absmax, w.nested_absmax, w.nested_code, w.nested_offset})[0];
}

Tensor matmul_4bit(const Tensor& x, const Quantized4Bit& weight, const Tensor& bias,
                   Precision precision) {
  return product_4bit(x, weight, bias, precision, /*backward=*/false);
}

Tensor matmul_4bit_backward(const Tensor& grad, const Quantized4Bit& weight) {
  return product_4bit(grad, weight, {}, Precision::exact, /*backward=*/true);
}

QuantizedBlockwise quantize_blockwise(const Tensor& x, const Tensor& code, std::int64_t blocksize) {
  const Tensor codebook = code.defined() ? code : dynamic_codebook();
  const std::vector<Tensor> stored = call(ops::QuantizeBlockwise{blocksize}, {x, codebook});
  return {stored[0], stored[1], codebook, blocksize, x.dtype()};
}

Tensor dequantize_blockwise(const QuantizedBlockwise& x) {
  return call(ops::DequantizeBlockwise{x.blocksize, x.dtype}, {x.codes, x.absmax, x.code})[0];
}

QuantizedInt8 int8_vectorwise_quant(const Tensor& x, float threshold) {
  return by_rows(call(ops::Int8VectorwiseQuant{threshold}, {x}));
}

DoubleQuantizedInt8 int8_double_quant(const Tensor& x, float threshold) {
  const std::vector<Tensor> outputs = call(ops::Int8DoubleQuant{threshold}, {x});
  return {by_rows(outputs), outputs[3], outputs[4]};
}

Tensor int8_vectorwise_dequant(const QuantizedInt8& x, DType dtype) {
  return call(ops::Int8VectorwiseDequant{dtype}, {x.codes, x.absmax})[0];
}

Tensor int8_matmul(const Tensor& a, const Tensor& b) { return call(ops::Int8Matmul{}, {a, b})[0]; }

Tensor int8_mm_dequant(const Tensor& products, const Tensor& a_absmax, const Tensor& b_absmax,
                       const Tensor& bias, DType dtype) {
  return call(ops::Int8MmDequant{dtype}, {products, bias, a_absmax, b_absmax})[0];
}

Tensor int8_scaled_matmul(const QuantizedInt8& a, const QuantizedInt8& b, const Tensor& bias,
                          DType dtype) {
  const Tensor& codes = all_codes("int8_scaled_matmul", "b", b);
  return call(ops::Int8ScaledMatmul{dtype}, {a.codes, bias, codes, b.absmax, a.absmax})[0];
}

Tensor int8_mixed_matmul(const Tensor& x, const QuantizedInt8& a, const QuantizedInt8& b,
                         const Tensor& bias) {
  const Tensor& codes = all_codes("int8_mixed_matmul", "b", b);
  return call(ops::Int8MixedMatmul{},
              {a.codes, bias, codes, b.absmax, a.absmax, x, a.outlier_columns})[0];
}

Tensor matmul_8bit(const Tensor& x, const QuantizedInt8& weight, const Tensor& bias,
                   Precision precision) {
  const Tensor& codes = all_codes("matmul_8bit", "weight", weight);
  return call(ops::QuantizedMatmul{ops::int8_format(), codes.shape(), precision},
              {x, bias, codes, weight.absmax})[0];
}

Tensor matmul_8bit_backward(const Tensor& grad, const QuantizedInt8& weight) {
  const Tensor& codes = all_codes("matmul_8bit_backward", "weight", weight);
  return call(
      ops::QuantizedMatmul{ops::int8_format(), codes.shape(), Precision::exact, /*backward=*/true},
      {grad, {}, codes, weight.absmax})[0];
}

}  // namespace anybit
