#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

/// Codes `count` elements of x that lie `stride` apart, and returns their absmax. Outliers do not
/// count, and become zero.
float quantize_line(const Tensor& x, std::int64_t first, std::int64_t count, std::int64_t stride,
                    float threshold, const Tensor& codes) {
  const auto kept = [&](std::int64_t i) {
    const auto value = static_cast<float>(load(x, first + i * stride));
    return threshold > 0 && std::fabs(value) >= threshold ? 0 : value;
  };
  double largest = 0;
  for (std::int64_t i = 0; i < count; ++i) largest = max_or_nan(largest, std::fabs(kept(i)));
  const auto absmax = static_cast<float>(largest);
  for (std::int64_t i = 0; i < count; ++i) {
    store(codes, first + i * stride, std::nearbyint(kept(i) * ops::int8_factor(absmax)));
  }
  return absmax;
}

/// Σₖ a[m, k] · b[n, k], which double holds exactly.
double dot(const Tensor& a, std::int64_t m, const Tensor& b, std::int64_t n) {
  const std::int64_t depth = b.shape()[1];
  double sum = 0;
  for (std::int64_t k = 0; k < depth; ++k) sum += load(a, m * depth + k) * load(b, n * depth + k);
  return sum;
}

/// out[m, n] = element(m, n) + bias[n]
template <class Element>
void fill(const Tensor& out, const Tensor& bias, const Element& element) {
  const std::int64_t width = out.shape().columns();
  for (std::int64_t i = 0; i < out.size(); ++i) {
    store(out, i, element(i / width, i % width) + (bias.defined() ? load(bias, i % width) : 0));
  }
}

/// For the inputs of Int8ScaledMatmul and Int8MixedMatmul.
template <class Inputs>
double scaled_dot(const Inputs& in, std::int64_t m, std::int64_t n) {
  return dot(in.a, m, in.b, n) * load(in.a_absmax, m) * load(in.b_absmax, n) / (127 * 127);
}

}  // namespace

void run(const ops::Int8VectorwiseQuant& op, In<ops::Int8VectorwiseQuant> in,
         Out<ops::Int8VectorwiseQuant> out) {
  const Tensor& x = in.x;
  const std::int64_t rows = x.shape().rows();
  const std::int64_t width = x.shape().columns();
  for (std::int64_t row = 0; row < rows; ++row) {
    store(out.absmax, row, quantize_line(x, row * width, width, 1, op.threshold, out.codes));
  }
  std::int64_t found = 0;
  for (std::int64_t column = 0; column < width; ++column) {
    bool has_outlier = false;
    for (std::int64_t row = 0; row < rows; ++row) {
      has_outlier |= op.threshold > 0 && std::fabs(load(x, row * width + column)) >= op.threshold;
    }
    if (!has_outlier) continue;
    out.outlier_columns.data<std::int64_t>()[found++] = column;
    for (std::int64_t row = 0; row < rows; ++row) store(out.codes, row * width + column, 0);
  }
  while (found < width) store(out.outlier_columns, found++, -1);
}

void run(const ops::Int8DoubleQuant& op, In<ops::Int8DoubleQuant> in,
         Out<ops::Int8DoubleQuant> out) {
  run(ops::Int8VectorwiseQuant{op.threshold}, {in.x}, {out.codes, out.absmax, out.outlier_columns});
  const Shape& shape = in.x.shape();
  for (std::int64_t column = 0; column < shape.columns(); ++column) {
    store(
        out.column_absmax, column,
        quantize_line(in.x, column, shape.rows(), shape.columns(), op.threshold, out.column_codes));
  }
}

void run(const ops::Int8VectorwiseDequant& /*op*/, In<ops::Int8VectorwiseDequant> in,
         const Tensor& out) {
  for (std::int64_t i = 0; i < in.codes.size(); ++i) {
    store(out, i, load(in.codes, i) * load(in.absmax, i / in.codes.shape().columns()) / 127);
  }
}

void run(const ops::Int8Matmul& /*op*/, In<ops::Int8Matmul> in, const Tensor& out) {
  fill(out, Tensor(), [&](std::int64_t m, std::int64_t n) { return dot(in.a, m, in.b, n); });
}

void run(const ops::Int8MmDequant& /*op*/, In<ops::Int8MmDequant> in, const Tensor& out) {
  fill(out, in.bias, [&](std::int64_t m, std::int64_t n) {
    return load(in.products, m * in.products.shape().columns() + n) * load(in.a_absmax, m) *
           load(in.b_absmax, n) / (127 * 127);
  });
}

void run(const ops::Int8ScaledMatmul& /*op*/, In<ops::Int8ScaledMatmul> in, const Tensor& out) {
  fill(out, in.bias, [&](std::int64_t m, std::int64_t n) { return scaled_dot(in, m, n); });
}

void run(const ops::Int8MixedMatmul& /*op*/, In<ops::Int8MixedMatmul> in, const Tensor& out) {
  const std::int64_t depth = in.b.shape()[1];
  fill(out, in.bias, [&](std::int64_t m, std::int64_t n) {
    double sum = scaled_dot(in, m, n);
    for (std::int64_t i = 0; i < in.outlier_columns.size(); ++i) {
      const std::int64_t k = ops::index_at(in.outlier_columns, i);
      if (k >= 0)
        sum += load(in.x, m * depth + k) * load(in.b, n * depth + k) * load(in.b_absmax, n) / 127;
    }
    return sum;
  });
}

void run(const ops::QuantizeBlockInt8& /*op*/, In<ops::QuantizeBlockInt8> in,
         Out<ops::QuantizeBlockInt8> out) {
  const Tensor& x = in.x;
  const std::int64_t width = x.shape()[1];
  auto* absmax = out.absmax.data<float>();
  for (std::int64_t row = 0; row < x.size(); row += width) {
    for (std::int64_t column = 0; column < width; column += ops::kInt8Block) {
      *absmax++ = quantize_line(x, row + column, std::min(ops::kInt8Block, width - column), 1, 0,
                                out.codes);
    }
  }
}

}  // namespace anybit::reference
