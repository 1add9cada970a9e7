// Linear 8-bit quantization: LLM.int8 (Dettmers et al., 2022), and products on 8-bit weights.
//
// A value is code · absmax / 127, with one absmax per row. A tensor of any rank counts as the
// matrix of its last dimension. A bias is optional, and may have any floating-point dtype.
#pragma once

#include "anybit/ops/format.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// The format of such codes, with an absmax for each row or for each `group` values of it.
constexpr WeightFormat int8_format(std::int64_t group = 0) {
  return {.family = Family::bytes, .bits = 8, .group = group, .unit = 127};
}

/// What values are multiplied by before they are rounded to codes. The floor keeps it finite.
inline float int8_factor(float absmax) { return 127.0F / (absmax < 1e-36F ? 1e-36F : absmax); }

/// x[..., k] → codes i8[..., k], absmax f32[rows], outlier_columns i64[k].
///
/// With a positive threshold, a magnitude that reaches it is an outlier. Outliers do not count for
/// absmax, and every column that holds one is coded as zero in all rows. `outlier_columns` lists
/// those columns in order, and is filled up with -1. A row with a NaN, or with an infinity that is
/// no outlier, gets it as its absmax.
struct Int8VectorwiseQuant {
  static constexpr std::string_view name = "int8_vectorwise_quant";
  ANYBIT_INPUTS(x);
  ANYBIT_OUTPUTS(codes, absmax, outlier_columns);
  float threshold = 0;
  ANYBIT_ATTRIBUTES(threshold);
  OutputTypes infer(const Types& in) const;
};

/// The same three outputs, and then the same by columns: column_codes i8[..., k] and
/// column_absmax f32[k]. There, only the outliers themselves are coded as zero.
struct Int8DoubleQuant {
  static constexpr std::string_view name = "int8_double_quant";
  ANYBIT_INPUTS(x);
  ANYBIT_OUTPUTS(codes, absmax, outlier_columns, column_codes, column_absmax);
  float threshold = 0;
  ANYBIT_ATTRIBUTES(threshold);
  OutputTypes infer(const Types& in) const;
};

/// codes · absmax / 127
struct Int8VectorwiseDequant {
  static constexpr std::string_view name = "int8_vectorwise_dequant";
  ANYBIT_INPUTS(codes, absmax);
  static constexpr std::array by_rows{at.codes, at.absmax};
  DType dtype = DType::f32;
  ANYBIT_ATTRIBUTES(dtype);
  OutputTypes infer(const Types& in) const;
};

/// a[..., k] · b[n, k]ᵀ → i32[..., n], exactly. k must be below 2^17, or that might not fit.
struct Int8Matmul {
  static constexpr std::string_view name = "int8_matmul";
  ANYBIT_INPUTS(a, b);
  static constexpr std::array by_rows{at.a};
  static OutputTypes infer(const Types& in);
};

/// products i32[..., n] · a_absmax[row] · b_absmax[column] / 127² + bias
struct Int8MmDequant {
  static constexpr std::string_view name = "int8_mm_dequant";
  ANYBIT_INPUTS(products, bias, a_absmax, b_absmax);
  static constexpr std::array by_rows{at.products, at.a_absmax};
  DType dtype = DType::f16;
  ANYBIT_ATTRIBUTES(dtype);
  OutputTypes infer(const Types& in) const;
};

/// The two ops above in one, for any k.
struct Int8ScaledMatmul {
  static constexpr std::string_view name = "int8_scaled_matmul";
  ANYBIT_INPUTS(a, bias, b, b_absmax, a_absmax);
  static constexpr std::array by_rows{at.a, at.a_absmax};
  DType dtype = DType::f16;
  ANYBIT_ATTRIBUTES(dtype);
  OutputTypes infer(const Types& in) const;
};

/// LLM.int8: the scaled product, plus the outlier columns of x times those of the dequantized b in
/// floating point. `a` is x as Int8VectorwiseQuant codes it. In outlier_columns, -1 is padding.
struct Int8MixedMatmul {
  static constexpr std::string_view name = "int8_mixed_matmul";
  ANYBIT_INPUTS(a, bias, b, b_absmax, a_absmax, x, outlier_columns);
  static constexpr std::array inspects{at.outlier_columns};
  static OutputTypes infer(const Types& in);
  static void check_values(std::span<const Tensor> in);
};

inline constexpr std::int64_t kInt8Block = 64;

/// x[n, k] → codes i8[n, k], absmax f32[n, ⌈k / 64⌉]: a scale for every 64 values of a row. The
/// model runner holds the output head so. It is a working format, and is never stored.
struct QuantizeBlockInt8 {
  static constexpr std::string_view name = "quantize_block_int8";
  ANYBIT_INPUTS(x);
  ANYBIT_OUTPUTS(codes, absmax);
  static OutputTypes infer(const Types& in);
};

}  // namespace anybit::ops
#pragma GCC visibility pop
