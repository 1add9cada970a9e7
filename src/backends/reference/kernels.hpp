// The reference kernels, one overload of `run` per op. They read any dtype as double, compute in
// double, and round once when they store. Their arguments are already validated.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "anybit/ops/op.hpp"
#include "core/elements.hpp"

namespace anybit::reference {

using ops::In;
using ops::Out;

void run(const ops::Identity& op, In<ops::Identity> in, const Tensor& out);
void run(const ops::Cast& op, In<ops::Cast> in, const Tensor& out);
void run(const ops::Relu& op, In<ops::Relu> in, const Tensor& out);
void run(const ops::Silu& op, In<ops::Silu> in, const Tensor& out);
void run(const ops::Gelu& op, In<ops::Gelu> in, const Tensor& out);
void run(const ops::Add& op, In<ops::Add> in, const Tensor& out);
void run(const ops::Mul& op, In<ops::Mul> in, const Tensor& out);
void run(const ops::Div& op, In<ops::Div> in, const Tensor& out);
void run(const ops::Sigmoid& op, In<ops::Sigmoid> in, const Tensor& out);
void run(const ops::SignedRoot& op, In<ops::SignedRoot> in, const Tensor& out);
void run(const ops::SoftCap& op, In<ops::SoftCap> in, const Tensor& out);
void run(const ops::Clamp& op, In<ops::Clamp> in, const Tensor& out);
void run(const ops::ClampedSwiglu& op, In<ops::ClampedSwiglu> in, const Tensor& out);

void run(const ops::Softmax& op, In<ops::Softmax> in, const Tensor& out);
void run(const ops::RmsNorm& op, In<ops::RmsNorm> in, const Tensor& out);
void run(const ops::LayerNorm& op, In<ops::LayerNorm> in, const Tensor& out);
void run(const ops::ScaleColumns& op, In<ops::ScaleColumns> in, const Tensor& out);
void run(const ops::Shortlist& op, In<ops::Shortlist> in, Out<ops::Shortlist> out);

void run(const ops::Matmul& op, In<ops::Matmul> in, const Tensor& out);
void run(const ops::AddLora& op, In<ops::AddLora> in, const Tensor& out);
void run(const ops::Transpose& op, In<ops::Transpose> in, const Tensor& out);
void run(const ops::Reshape& op, In<ops::Reshape> in, const Tensor& out);
void run(const ops::Slice& op, In<ops::Slice> in, const Tensor& out);
void run(const ops::GatherColumns& op, In<ops::GatherColumns> in, const Tensor& out);
void run(const ops::Embedding& op, In<ops::Embedding> in, const Tensor& out);

void run(const ops::RopeTable& op, In<ops::RopeTable> in, const Tensor& out);
void run(const ops::Rope& op, In<ops::Rope> in, const Tensor& out);
void run(const ops::PagedAttention& op, In<ops::PagedAttention> in, const Tensor& out);
void run(const ops::ChooseKeys& op, In<ops::ChooseKeys> in, const Tensor& out);
void run(const ops::SelfAttention& op, In<ops::SelfAttention> in, const Tensor& out);

void run(const ops::Quantize4Bit& op, In<ops::Quantize4Bit> in, Out<ops::Quantize4Bit> out);
void run(const ops::Dequantize4Bit& op, In<ops::Dequantize4Bit> in, const Tensor& out);

void run(const ops::QuantizeBlockwise& op, In<ops::QuantizeBlockwise> in,
         Out<ops::QuantizeBlockwise> out);
void run(const ops::DequantizeBlockwise& op, In<ops::DequantizeBlockwise> in, const Tensor& out);

void run(const ops::Int8VectorwiseQuant& op, In<ops::Int8VectorwiseQuant> in,
         Out<ops::Int8VectorwiseQuant> out);
void run(const ops::Int8DoubleQuant& op, In<ops::Int8DoubleQuant> in,
         Out<ops::Int8DoubleQuant> out);
void run(const ops::Int8VectorwiseDequant& op, In<ops::Int8VectorwiseDequant> in,
         const Tensor& out);
void run(const ops::Int8Matmul& op, In<ops::Int8Matmul> in, const Tensor& out);
void run(const ops::Int8MmDequant& op, In<ops::Int8MmDequant> in, const Tensor& out);
void run(const ops::Int8ScaledMatmul& op, In<ops::Int8ScaledMatmul> in, const Tensor& out);
void run(const ops::Int8MixedMatmul& op, In<ops::Int8MixedMatmul> in, const Tensor& out);
void run(const ops::QuantizeInt5& op, In<ops::QuantizeInt5> in, Out<ops::QuantizeInt5> out);
void run(const ops::QuantizeBlockInt8& op, In<ops::QuantizeBlockInt8> in,
         Out<ops::QuantizeBlockInt8> out);

void run(const ops::QuantizedMatmul& op, In<ops::QuantizedMatmul> in, const Tensor& out);
void run(const ops::QuantizedEmbedding& op, In<ops::QuantizedEmbedding> in, const Tensor& out);
void run(const ops::FusedLinear& op, In<ops::FusedLinear> in, Out<ops::FusedLinear> out);

void run(const ops::CausalConv& op, In<ops::CausalConv> in, const Tensor& out);
void run(const ops::DeltaRule& op, In<ops::DeltaRule> in, const Tensor& out);
void run(const ops::SelectiveScan& op, In<ops::SelectiveScan> in, const Tensor& out);

void run(const ops::ChooseExperts& op, In<ops::ChooseExperts> in, Out<ops::ChooseExperts> out);
void run(const ops::RoutedMatmul& op, In<ops::RoutedMatmul> in, const Tensor& out);
void run(const ops::MixExperts& op, In<ops::MixExperts> in, const Tensor& out);

void run(const ops::RmsNormBackward& op, In<ops::RmsNormBackward> in, const Tensor& out);
void run(const ops::Gate& op, In<ops::Gate> in, const Tensor& out);
void run(const ops::GateBackward& op, In<ops::GateBackward> in, Out<ops::GateBackward> out);
void run(const ops::AddLoraBackward& op, In<ops::AddLoraBackward> in,
         Out<ops::AddLoraBackward> out);
void run(const ops::AttentionBackward& op, In<ops::AttentionBackward> in,
         Out<ops::AttentionBackward> out);
void run(const ops::DeltaRuleBackward& op, In<ops::DeltaRuleBackward> in,
         Out<ops::DeltaRuleBackward> out);
void run(const ops::SelectiveScanBackward& op, In<ops::SelectiveScanBackward> in,
         Out<ops::SelectiveScanBackward> out);
void run(const ops::CausalConvBackward& op, In<ops::CausalConvBackward> in, const Tensor& out);
void run(const ops::CrossEntropy& op, In<ops::CrossEntropy> in, const Tensor& out);
void run(const ops::OptimizerStep& op, In<ops::OptimizerStep> in, const Tensor& out);

void run(const ops::ScatterReduce& op, In<ops::ScatterReduce> in, const Tensor& out);
/// Combines rows [first, last) of the values into `out`. Threads may do that at the same time.
void scatter(Reduction reduction, In<ops::ScatterReduce> in, const Tensor& out, std::int64_t first,
             std::int64_t last);

/// Codes one block with a codebook of 256, and returns its absmax.
float quantize_block(std::span<const float> values, const float* code, std::uint8_t* codes);

/// The weights of a matrix that has `columns` columns, from their stored form.
class StoredWeights {
 public:
  StoredWeights(const WeightFormat& format, std::int64_t columns, const StoredMatrix& in);
  double operator()(std::int64_t row, std::int64_t column) const;

 private:
  WeightFormat format_;
  std::int64_t columns_;
  const Tensor& codes_;
  const Tensor& grid_;
  GroupIndex group_of_;
  std::optional<BlockScales> scales_;
};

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

inline double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x))); }

/// The larger of the two; NaN if either is.
inline double max_or_nan(double a, double b) { return a > b || std::isnan(a) ? a : b; }

}  // namespace anybit::reference
