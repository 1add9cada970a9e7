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
  /// Never quantized while loading, as a router is: it is small, and its errors change choices.
  bool stays_as_stored = false;
  /// Training leaves it alone, as it does a router.
  bool is_frozen = false;
};

/// A matrix for each head, cut out of a linear layer whose rows go head by head.
struct HeadMatrices {
  std::string name;
  std::int64_t heads;
  /// Of one head's part of that layer.
  Shape shape;
  /// The rows of that part.
  std::int64_t first, count;
  bool transposed;
  /// GGUF has them ready, in this module.
  std::string stacked_name;
};

/// i32, where element i is `index(i)`.
Tensor indices(const Shape& shape, FunctionRef<std::int64_t(std::int64_t)> index);

/// Weights [outputs, inputs] in the graph.
struct Matrix {
  ops::QuantizedMatmul product;
  /// The codes, and the scales if there are any.
  std::vector<ValueId> tensors;
  /// As in `io::QuantizedLayer`.
  Tensor inputs;
  /// It is a plain tensor, which ops other than products can read.
  bool is_plain = false;
};

class Matrices {
 public:
  /// Sets what `info` says of quantization.
  Matrices(Weights& weights, ir::Graph& graph, const ModelOptions& options, io::Method method,
           ModelInfo& info);

  /// From now on, unless the precision is `exact`, products round float weights to 12 bits.
  void round_floats_in_products() { rounds_floats_ = info_.precision != Precision::exact; }

  Matrix plain_matrix(ValueId weight, const Shape& shape) const;
  Matrix of_layer(const LinearLayer& layer, std::int64_t inputs);
  /// x times each slot's expert's matrix, plus its bias.
  ValueId multiply_experts(ValueId x, ValueId chosen, const io::ExpertLayer& layer);
  /// All, one below the other.
  Matrix of_heads(const HeadMatrices& layer);
  /// As `RoutedMatmul`, for a stack of `count` matrices.
  ValueId multiply_stack(ValueId x, ValueId chosen, const Matrix& stack, std::int64_t first,
                         std::int64_t count, ValueId bias = {});
  /// The matrix of `module`, which is the table's name or kHead, as it was trained.
  Matrix of_table(const Embedding& table, const std::string& module);
  /// The first rows of a table, whose whole matrix the graph must not use as well.
  Matrix first_rows(Matrix matrix, std::int64_t count);
  /// The output head as it is run.
  Matrix narrowed(const Matrix& head, const Embedding& table);

  /// x · matrixᵀ + bias
  ValueId multiply(ValueId x, const Matrix& matrix, ValueId bias);
  /// The rows that `ids` name, as f32.
  ValueId rows_of(const Matrix& matrix, ValueId ids);
  /// Its values as f32, computed now.
  Tensor expand(const Matrix& matrix);

 private:
  Matrix quantized(const WeightFormat& format, const Shape& shape, std::vector<ValueId> tensors);
  /// The checkpoint's weights of a module, if they are not a plain tensor; and if they are.
  std::optional<Matrix> as_stored(const std::string& module, const Shape& shape);
  ValueId plain_weights(const std::string& module, const Shape& shape, Role role);
  void count_stored(const std::string& module, const std::string& format,
                    const std::vector<ValueId>& tensors);
  void count_loaded(const Matrix& matrix);
  std::size_t bytes_of(const std::vector<ValueId>& tensors) const;
  /// x with its columns in the matrix's order.
  ValueId ordered_for(ValueId x, const Matrix& matrix);
  ValueId decoded_rows(const Matrix& matrix, ValueId ids);
  Matrix of_stack(const io::ExpertStack& stack, const std::string& label);
  /// Empty if its experts cannot be read one by one.
  decltype(ops::RoutedMatmul::read_expert) expert_reader(const io::ExpertStack& stack) const;
  Matrix quantize(ValueId weight, const Shape& shape);

  Weights& weights_;
  ir::Graph& graph_;
  ModelInfo& info_;
  /// What plain layers are quantized to.
  Quantization quantization_;
  bool rounds_floats_ = false;
  bool double_quant_;
  /// Only bitsandbytes' formats, which we also make ourselves, get a narrow head.
  bool all_as_stored_;
  /// By module, so that a tied head is read once.
  std::map<std::string, Matrix> stored_;
  std::set<std::string> counted_modules_;
  std::set<std::size_t> counted_codes_;
  /// Layers that read one x in one order share the gathering, and can then be fused.
  std::map<std::pair<std::size_t, Digest>, ValueId> gathered_;
};

}  // namespace anybit::llm
