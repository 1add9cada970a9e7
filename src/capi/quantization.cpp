#include "capi/boundary.hpp"

using namespace anybit;
using namespace anybit::capi;

namespace {

Quant4 to_quant4(int type) { return to_enum(type, quant4_types().back(), "type"); }

Quantized4Bit view(const anybit_quantized_4bit* weight) {
  const anybit_quantized_4bit& w = required(weight, "weight");
  return {unwrap(w.packed),        unwrap(w.absmax),      to_shape(w.shape, w.rank),
          to_dtype(w.dtype),       to_quant4(w.type),     w.blocksize,
          unwrap(w.nested_absmax), unwrap(w.nested_code), unwrap(w.nested_offset)};
}

QuantizedInt8 view(const anybit_quantized_int8* matrix) {
  const anybit_quantized_int8& m = required(matrix, "an int8 matrix");
  return {unwrap(m.codes), unwrap(m.absmax), unwrap(m.outlier_columns)};
}

}  // namespace

int anybit_dynamic_codebook(anybit_tensor** res, bool is_signed, int max_exponent_bits,
                            int total_bits) {
  return give(res, [&] { return dynamic_codebook(is_signed, max_exponent_bits, total_bits); });
}

int anybit_linear_codebook(anybit_tensor** res, bool is_signed, int total_bits, bool add_zero) {
  return give(res, [&] { return linear_codebook(is_signed, total_bits, add_zero); });
}

int anybit_fp8_codebook(anybit_tensor** res, bool is_signed, int exponent_bits,
                        int precision_bits) {
  return give(res, [&] { return fp8_codebook(is_signed, exponent_bits, precision_bits); });
}

int anybit_quantize_blockwise(anybit_tensor** codes, anybit_tensor** absmax, const anybit_tensor* x,
                              const anybit_tensor* code, int64_t blocksize) {
  return guard([&] {
    const QuantizedBlockwise q =
        quantize_blockwise(unwrap(x), required(code, "code").tensor, blocksize);
    hand_over<2>({codes, absmax}, {q.codes, q.absmax});
  });
}

int anybit_dequantize_blockwise(anybit_tensor** res, const anybit_tensor* codes,
                                const anybit_tensor* absmax, const anybit_tensor* code,
                                int64_t blocksize, int dtype) {
  return give(res, [&] {
    return dequantize_blockwise(
        {unwrap(codes), unwrap(absmax), unwrap(code), blocksize, to_dtype(dtype)});
  });
}

int anybit_quantize_4bit(anybit_quantized_4bit* res, const anybit_tensor* x, int type,
                         int64_t blocksize, bool double_quant) {
  return give(res, [&] {
    const Quantized4Bit q = quantize_4bit(unwrap(x), to_quant4(type), blocksize, double_quant);
    anybit_quantized_4bit w{.rank = q.shape.rank(),
                            .blocksize = blocksize,
                            .dtype = static_cast<int>(q.dtype),
                            .type = type};
    std::copy(q.shape.begin(), q.shape.end(), w.shape);
    hand_over<5>({&w.packed, &w.absmax, &w.nested_absmax, &w.nested_code, &w.nested_offset},
                 {q.packed, q.absmax, q.nested_absmax, q.nested_code, q.nested_offset});
    return w;
  });
}

void anybit_quantized_4bit_free(anybit_quantized_4bit* weight) {
  if (weight == nullptr) return;
  free_all({&weight->packed, &weight->absmax, &weight->nested_absmax, &weight->nested_code,
            &weight->nested_offset});
}

int anybit_dequantize_4bit(anybit_tensor** res, const anybit_quantized_4bit* weight) {
  return give(res, [&] { return dequantize_4bit(view(weight)); });
}

int anybit_matmul_4bit(anybit_tensor** res, const anybit_tensor* x,
                       const anybit_quantized_4bit* weight, const anybit_tensor* bias,
                       int precision) {
  return give(res, [&] {
    return matmul_4bit(unwrap(x), view(weight), unwrap(bias), to_precision(precision));
  });
}

int anybit_matmul_4bit_backward(anybit_tensor** res, const anybit_tensor* grad,
                                const anybit_quantized_4bit* weight) {
  return give(res, [&] { return matmul_4bit_backward(unwrap(grad), view(weight)); });
}

int anybit_int8_vectorwise_quant(anybit_quantized_int8* res, const anybit_tensor* x,
                                 float threshold) {
  return give(res, [&] {
    const QuantizedInt8 q = int8_vectorwise_quant(unwrap(x), threshold);
    anybit_quantized_int8 m{};
    hand_over<3>({&m.codes, &m.absmax, &m.outlier_columns}, {q.codes, q.absmax, q.outlier_columns});
    return m;
  });
}

int anybit_int8_double_quant(anybit_quantized_int8* rows, anybit_tensor** column_codes,
                             anybit_tensor** column_absmax, const anybit_tensor* x,
                             float threshold) {
  return guard([&] {
    anybit_quantized_int8& m = required(rows, "rows");
    const DoubleQuantizedInt8 q = int8_double_quant(unwrap(x), threshold);
    hand_over<5>(
        {&m.codes, &m.absmax, &m.outlier_columns, column_codes, column_absmax},
        {q.rows.codes, q.rows.absmax, q.rows.outlier_columns, q.column_codes, q.column_absmax});
  });
}

void anybit_quantized_int8_free(anybit_quantized_int8* x) {
  if (x != nullptr) free_all({&x->codes, &x->absmax, &x->outlier_columns});
}

int anybit_int8_vectorwise_dequant(anybit_tensor** res, const anybit_quantized_int8* x, int dtype) {
  return give(res, [&] { return int8_vectorwise_dequant(view(x), to_dtype(dtype)); });
}

int anybit_int8_matmul(anybit_tensor** res, const anybit_tensor* a, const anybit_tensor* b) {
  return give(res, [&] { return int8_matmul(unwrap(a), unwrap(b)); });
}

int anybit_int8_mm_dequant(anybit_tensor** res, const anybit_tensor* products,
                           const anybit_tensor* a_absmax, const anybit_tensor* b_absmax,
                           const anybit_tensor* bias, int dtype) {
  return give(res, [&] {
    return int8_mm_dequant(unwrap(products), unwrap(a_absmax), unwrap(b_absmax), unwrap(bias),
                           to_dtype(dtype));
  });
}

int anybit_int8_scaled_matmul(anybit_tensor** res, const anybit_quantized_int8* a,
                              const anybit_quantized_int8* b, const anybit_tensor* bias,
                              int dtype) {
  return give(res,
              [&] { return int8_scaled_matmul(view(a), view(b), unwrap(bias), to_dtype(dtype)); });
}

int anybit_int8_mixed_matmul(anybit_tensor** res, const anybit_tensor* x,
                             const anybit_quantized_int8* a, const anybit_quantized_int8* b,
                             const anybit_tensor* bias) {
  return give(res, [&] { return int8_mixed_matmul(unwrap(x), view(a), view(b), unwrap(bias)); });
}

int anybit_matmul_8bit(anybit_tensor** res, const anybit_tensor* x,
                       const anybit_quantized_int8* weight, const anybit_tensor* bias,
                       int precision) {
  return give(res, [&] {
    return matmul_8bit(unwrap(x), view(weight), unwrap(bias), to_precision(precision));
  });
}

int anybit_matmul_8bit_backward(anybit_tensor** res, const anybit_tensor* grad,
                                const anybit_quantized_int8* weight) {
  return give(res, [&] { return matmul_8bit_backward(unwrap(grad), view(weight)); });
}
