#include "llm/matrices.hpp"

namespace anybit::llm {

// A checkpoint that is already quantized runs as it is stored, its plain layers too.
Matrices::Matrices(Weights& weights, ir::Graph& graph, const ModelOptions& options,
                   bool stored_quantized, ModelInfo& info)
    : weights_(weights),
      graph_(graph),
      info_(info),
      quantization_(stored_quantized ? Quantization::none : options.quantization),
      double_quant_(options.double_quant) {
  info.quantization = quantization_;
  info.precision = options.precision;
}

Matrix Matrices::as_stored(const io::QuantizedLayer& layer, const Shape& shape) {
  Matrix matrix{ops::Matmul8Bit{info_.precision}};
  for (const Tensor& tensor : layer.tensors) matrix.tensors.push_back(graph_.constant(tensor));
  info_.already_quantized = true;
  info_.quantization = Quantization::int8;
  if (!layer.type) return matrix;
  info_.quantization = layer.type == Quant4::nf4 ? Quantization::nf4 : Quantization::fp4;
  return {ops::Matmul4Bit{*layer.type, layer.blocksize, shape, info_.precision}, matrix.tensors};
}

Matrix Matrices::quantize(ValueId weight, const Shape& shape) {
  if (quantization_ == Quantization::int8) {
    // LLM.int8's weights. Its outlier columns are found across a batch, which would make a token's
    // logits depend on its neighbours; this product is more accurate and needs none.
    const std::vector<ValueId> codes = weights_.convert(ops::Int8VectorwiseQuant{}, weight);
    return {ops::Matmul8Bit{info_.precision}, {codes[0], codes[1]}};
  }
  const Quant4 type = quantization_ == Quantization::nf4 ? Quant4::nf4 : Quant4::fp4;
  constexpr std::int64_t kBlocksize = io::LayerFormat::kBlocksize;
  std::vector<ValueId> stored = weights_.convert(ops::Quantize4Bit{type, kBlocksize}, weight);
  if (double_quant_) {
    const ValueId code = graph_.constant(dynamic_codebook());
    const std::vector<ValueId> nested =
        graph_.add_node(ops::QuantizeBlockwise{kNestedBlock, /*centred=*/true}, {stored[1], code});
    stored = {stored[0], nested[0], nested[1], code, nested[2]};
  }
  return {ops::Matmul4Bit{type, kBlocksize, shape, info_.precision}, stored};
}

Matrix Matrices::of_layer(const LinearLayer& layer, std::int64_t inputs) {
  const std::string name = layer.name + ".weight";
  const Shape shape{layer.outputs, inputs};
  const Shape stored_shape = layer.transposed ? Shape{inputs, layer.outputs} : shape;
  const auto quantized = weights_.quantized(layer.name, shape);
  const ValueId own = weights_.replacement(name, stored_shape);
  if (quantized && !own) return as_stored(*quantized, shape);

  const Role role = layer.transposed ? Role::transposed_linear : Role::linear;
  ValueId weight = own ? own : weights_.stored(name, stored_shape, role);
  if (layer.transposed) weight = weights_.convert(ops::Transpose{}, weight)[0];
  // A layer that was trained in full is not quantized again.
  if (own || quantization_ == Quantization::none) return {ops::Linear{}, {weight}};
  return quantize(weight, shape);
}

Matrix Matrices::of_head(const Embedding& table) {
  if (weights_.quantized(kHead, table.shape))
    return of_layer({kHead, table.shape[0]}, table.shape[1]);
  return {ops::Linear{}, {weights_.table(table, kHead)}};
}

Matrix Matrices::narrowed(const Matrix& head, HeadWidth width) {
  if (info_.precision == Precision::exact || info_.quantization == Quantization::none ||
      !std::holds_alternative<ops::Linear>(head.product)) {
    return head;
  }
  const ValueId weight = head.tensors[0];
  if (width == HeadWidth::eight_bits)
    return {ops::Matmul8Bit{Precision::fast}, weights_.convert(ops::QuantizeBlockInt8{}, weight)};
  if (graph_.type(weight).dtype != DType::f32) return head;
  return {ops::Linear{}, weights_.convert(ops::Cast{DType::f16}, weight)};
}

ValueId Matrices::multiply(ValueId x, const Matrix& matrix, ValueId bias) {
  if (std::holds_alternative<ops::Linear>(matrix.product))
    return graph_.add(matrix.product, {x, matrix.tensors[0], bias});
  std::vector<ValueId> inputs{x, bias};
  inputs.insert(inputs.end(), matrix.tensors.begin(), matrix.tensors.end());
  return graph_.add(matrix.product, inputs);
}

Tensor Matrices::expand(const Matrix& matrix) const {
  ops::Op op = ops::Cast{DType::f32};
  if (std::holds_alternative<ops::Matmul8Bit>(matrix.product)) op = ops::Int8VectorwiseDequant{};
  if (const auto* product = std::get_if<ops::Matmul4Bit>(&matrix.product))
    op = ops::Dequantize4Bit{product->type, product->blocksize, product->shape};
  return weights_.evaluate(op, matrix.tensors);
}

}  // namespace anybit::llm
