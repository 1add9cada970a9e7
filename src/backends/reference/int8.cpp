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

/// For the inputs of Int8ScaledMatmul.
double scaled_dot(Tensors in, std::int64_t m, std::int64_t n) {
  return dot(in[0], m, in[2], n) * load(in[4], m) * load(in[3], n) / (127 * 127);
}

}  // namespace

void run(const ops::Int8VectorwiseQuant& op, Tensors in, Tensors out) {
  const Tensor& x = in[0];
  const std::int64_t rows = x.shape().rows();
  const std::int64_t width = x.shape().columns();
  for (std::int64_t row = 0; row < rows; ++row) {
    store(out[1], row, quantize_line(x, row * width, width, 1, op.threshold, out[0]));
  }
  std::int64_t found = 0;
  for (std::int64_t column = 0; column < width; ++column) {
    bool has_outlier = false;
    for (std::int64_t row = 0; row < rows; ++row) {
      has_outlier |= op.threshold > 0 && std::fabs(load(x, row * width + column)) >= op.threshold;
    }
    if (!has_outlier) continue;
    out[2].data<std::int64_t>()[found++] = column;
    for (std::int64_t row = 0; row < rows; ++row) store(out[0], row * width + column, 0);
  }
  while (found < width) store(out[2], found++, -1);
}

void run(const ops::Int8DoubleQuant& op, Tensors in, Tensors out) {
  run(ops::Int8VectorwiseQuant{op.threshold}, in, out);
  const Shape& shape = in[0].shape();
  for (std::int64_t column = 0; column < shape.columns(); ++column) {
    store(out[4], column,
          quantize_line(in[0], column, shape.rows(), shape.columns(), op.threshold, out[3]));
  }
}

void run(const ops::Int8VectorwiseDequant& /*op*/, Tensors in, Tensors out) {
  for (std::int64_t i = 0; i < in[0].size(); ++i) {
    store(out[0], i, load(in[0], i) * load(in[1], i / in[0].shape().columns()) / 127);
  }
}

void run(const ops::Int8Matmul& /*op*/, Tensors in, Tensors out) {
  fill(out[0], Tensor(), [&](std::int64_t m, std::int64_t n) { return dot(in[0], m, in[1], n); });
}

void run(const ops::Int8MmDequant& /*op*/, Tensors in, Tensors out) {
  fill(out[0], in[1], [&](std::int64_t m, std::int64_t n) {
    return load(in[0], m * in[0].shape().columns() + n) * load(in[2], m) * load(in[3], n) /
           (127 * 127);
  });
}

void run(const ops::Int8ScaledMatmul& /*op*/, Tensors in, Tensors out) {
  fill(out[0], in[1], [&](std::int64_t m, std::int64_t n) { return scaled_dot(in, m, n); });
}

void run(const ops::Int8MixedMatmul& /*op*/, Tensors in, Tensors out) {
  const std::int64_t depth = in[2].shape()[1];
  fill(out[0], in[1], [&](std::int64_t m, std::int64_t n) {
    double sum = scaled_dot(in, m, n);
    for (std::int64_t i = 0; i < in[6].size(); ++i) {
      const std::int64_t k = ops::index_at(in[6], i);
      if (k >= 0)
        sum += load(in[5], m * depth + k) * load(in[2], n * depth + k) * load(in[3], n) / 127;
    }
    return sum;
  });
}

void run(const ops::QuantizeBlockInt8& /*op*/, Tensors in, Tensors out) {
  const Tensor& x = in[0];
  const std::int64_t width = x.shape()[1];
  auto* absmax = out[1].data<float>();
  for (std::int64_t row = 0; row < x.size(); row += width) {
    for (std::int64_t column = 0; column < width; column += ops::kInt8Block) {
      *absmax++ =
          quantize_line(x, row + column, std::min(ops::kInt8Block, width - column), 1, 0, out[0]);
    }
  }
}

void run(const ops::Matmul8Bit& op, Tensors in, Tensors out) {
  const Tensor& codes = in[2];
  const ops::Int8Scales absmax(in[3]);
  const auto weight = [&](std::int64_t n, std::int64_t k) {
    if (op.backward) std::swap(n, k);
    return load(codes, n * codes.shape()[1] + k) * absmax.at(n, k) / 127;
  };
  product(in[0], weight, in[1], out[0]);
}

}  // namespace anybit::reference
