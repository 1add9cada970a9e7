// The reference kernels, one overload of `run` per op. They read any dtype as double, compute in
// double, and round once when they store. Their arguments are already validated.
#pragma once

#include <span>

#include "anybit/ops/op.hpp"
#include "core/elements.hpp"

namespace anybit::reference {

using Tensors = std::span<const Tensor>;

void run(const ops::Identity& op, Tensors in, Tensors out);
void run(const ops::Cast& op, Tensors in, Tensors out);
void run(const ops::Relu& op, Tensors in, Tensors out);
void run(const ops::Silu& op, Tensors in, Tensors out);
void run(const ops::Gelu& op, Tensors in, Tensors out);
void run(const ops::Add& op, Tensors in, Tensors out);
void run(const ops::Mul& op, Tensors in, Tensors out);

void run(const ops::Softmax& op, Tensors in, Tensors out);
void run(const ops::RmsNorm& op, Tensors in, Tensors out);
void run(const ops::LayerNorm& op, Tensors in, Tensors out);
void run(const ops::ScaleColumns& op, Tensors in, Tensors out);

void run(const ops::Matmul& op, Tensors in, Tensors out);
void run(const ops::Linear& op, Tensors in, Tensors out);
void run(const ops::Transpose& op, Tensors in, Tensors out);
void run(const ops::Reshape& op, Tensors in, Tensors out);
void run(const ops::Slice& op, Tensors in, Tensors out);
void run(const ops::Embedding& op, Tensors in, Tensors out);

void run(const ops::RopeTable& op, Tensors in, Tensors out);
void run(const ops::Rope& op, Tensors in, Tensors out);
void run(const ops::Attention& op, Tensors in, Tensors out);

void run(const ops::Quantize4Bit& op, Tensors in, Tensors out);
void run(const ops::Dequantize4Bit& op, Tensors in, Tensors out);
void run(const ops::Matmul4Bit& op, Tensors in, Tensors out);

void run(const ops::QuantizeBlockwise& op, Tensors in, Tensors out);
void run(const ops::DequantizeBlockwise& op, Tensors in, Tensors out);

void run(const ops::Int8VectorwiseQuant& op, Tensors in, Tensors out);
void run(const ops::Int8DoubleQuant& op, Tensors in, Tensors out);
void run(const ops::Int8VectorwiseDequant& op, Tensors in, Tensors out);
void run(const ops::Int8Matmul& op, Tensors in, Tensors out);
void run(const ops::Int8MmDequant& op, Tensors in, Tensors out);
void run(const ops::Int8ScaledMatmul& op, Tensors in, Tensors out);
void run(const ops::Int8MixedMatmul& op, Tensors in, Tensors out);
void run(const ops::QuantizeBlockInt8& op, Tensors in, Tensors out);
void run(const ops::Matmul8Bit& op, Tensors in, Tensors out);

void run(const ops::OptimizerStep& op, Tensors in, Tensors out);

void run(const ops::ScatterReduce& op, Tensors in, Tensors out);
/// Combines rows [first, last) of the values into `out`. Threads may do that at the same time.
void scatter(Reduction reduction, Tensors in, const Tensor& out, std::int64_t first,
             std::int64_t last);

/// Codes one block with a codebook of 256, and returns its absmax.
float quantize_block(std::span<const float> values, const float* code, std::uint8_t* codes);

/// out[m, n] = Σₖ x[m, k] · weight(n, k) + bias[n]. The bias may be undefined.
template <class Weight>
void product(const Tensor& x, const Weight& weight, const Tensor& bias, const Tensor& out) {
  const std::int64_t depth = x.shape().columns();
  const std::int64_t width = out.shape().columns();
  for (std::int64_t m = 0; m < out.shape().rows(); ++m) {
    for (std::int64_t n = 0; n < width; ++n) {
      double sum = bias.defined() ? load(bias, n) : 0;
      for (std::int64_t k = 0; k < depth; ++k) sum += load(x, m * depth + k) * weight(n, k);
      store(out, m * width + n, sum);
    }
  }
}

/// The larger of the two; NaN if either is.
inline double max_or_nan(double a, double b) { return a > b || std::isnan(a) ? a : b; }

}  // namespace anybit::reference
