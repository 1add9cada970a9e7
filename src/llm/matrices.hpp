// The form in which each linear layer's weights are multiplied: as they are stored, or quantized
// while the model loads.
#pragma once

#include "llm/weights.hpp"

namespace anybit::llm {

/// A linear layer of the checkpoint: `name`.weight, and `name`.bias if it has one.
struct LinearLayer {
  std::string name;
  std::int64_t outputs;
  bool bias = false;
  /// Stored as [inputs, outputs], as GPT-2 does.
  bool transposed = false;
};

/// How far `fast` may narrow the output head.
enum class HeadWidth : std::uint8_t { eight_bits, sixteen_bits };

/// Weights [outputs, inputs] in the graph.
struct Matrix {
  ops::QuantizedMatmul product;
  /// The codes, and the scales if there are any.
  std::vector<ValueId> tensors;

  bool is_floats() const { return product.format.family == Family::floats; }
};

class Matrices {
 public:
  /// Sets what `info` says of quantization.
  Matrices(Weights& weights, ir::Graph& graph, const ModelOptions& options, bool stored_quantized,
           ModelInfo& info);

  Matrix of_layer(const LinearLayer& layer, std::int64_t inputs);
  /// The output head as it was trained, and then as it is run.
  Matrix of_head(const Embedding& table);
  Matrix narrowed(const Matrix& head, HeadWidth width);

  /// x · matrixᵀ + bias
  ValueId multiply(ValueId x, const Matrix& matrix, ValueId bias);
  /// Its values as f32, computed now.
  Tensor expand(const Matrix& matrix) const;

 private:
  Matrix quantized(const WeightFormat& format, const Shape& shape, std::vector<ValueId> tensors);
  Matrix as_stored(const std::string& name, const io::QuantizedLayer& layer, const Shape& shape);
  Matrix quantize(ValueId weight, const Shape& shape);

  Weights& weights_;
  ir::Graph& graph_;
  ModelInfo& info_;
  /// What plain layers are quantized to.
  Quantization quantization_;
  bool double_quant_;
};

}  // namespace anybit::llm
