#include "llm/matrices.hpp"

#include "core/text.hpp"
#include "llm/quantization.hpp"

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

Matrix Matrices::quantized(const WeightFormat& format, const Shape& shape,
                           std::vector<ValueId> tensors) {
  info_.has_short_groups |= format.group == 32;
  return {{format, shape, info_.precision}, std::move(tensors)};
}

Matrix Matrices::as_stored(const std::string& name, const io::QuantizedLayer& layer,
                           const Shape& shape) {
  std::vector<ValueId> tensors;
  tensors.reserve(layer.tensors.size());
  for (const Tensor& tensor : layer.tensors)
    tensors.push_back(weights_.constant(tensor, concat(name, ", stored tensor ", tensors.size())));
  info_.already_quantized = true;
  info_.quantization = quantization_of(layer.type);
  const bool nested = tensors.size() > 2;
  return quantized(
      layer.type ? format_of(*layer.type, layer.blocksize, nested) : ops::int8_format(), shape,
      tensors);
}

Matrix Matrices::quantize(ValueId weight, const Shape& shape) {
  const io::LayerFormat format = layer_format(quantization_, double_quant_);
  const auto run = [&](const ops::Op& op, const std::vector<ValueId>& inputs) {
    return inputs.size() == 1 ? weights_.convert(op, inputs.front()) : graph_.add_node(op, inputs);
  };
  const auto constant = [&](const Tensor& code) {
    return weights_.constant(code, "the nested code");
  };
  // For int8 these are LLM.int8's weights. Its outlier columns are found across a batch, which
  // would make a token's logits depend on its neighbours; our product is more accurate and needs
  // none.
  return quantized(format.type ? format_of(*format.type, io::LayerFormat::kBlocksize, double_quant_)
                               : ops::int8_format(),
                   shape, quantize_matrix(format, weight, run, constant));
}

Matrix Matrices::of_layer(const LinearLayer& layer, std::int64_t inputs) {
  const std::string name = layer.name + ".weight";
  const Shape shape{layer.outputs, inputs};
  const Shape stored_shape = layer.transposed ? Shape{inputs, layer.outputs} : shape;
  const auto stored = weights_.quantized(layer.name, shape);
  const ValueId own = weights_.replacement(name, stored_shape);
  if (stored && !own) return as_stored(layer.name, *stored, shape);

  const Role role = layer.transposed ? Role::transposed_linear : Role::linear;
  ValueId weight = own ? own : weights_.stored(name, stored_shape, role);
  if (layer.transposed) weight = weights_.convert(ops::Transpose{}, weight)[0];
  // A layer that was trained in full is not quantized again.
  if (own || quantization_ == Quantization::none) return {{.shape = shape}, {weight}};
  return quantize(weight, shape);
}

Matrix Matrices::of_head(const Embedding& table) {
  if (weights_.quantized(kHead, table.shape))
    return of_layer({kHead, table.shape[0]}, table.shape[1]);
  return {{.shape = table.shape}, {weights_.table(table, kHead)}};
}

Matrix Matrices::narrowed(const Matrix& head, HeadWidth width) {
  if (info_.precision == Precision::exact || info_.quantization == Quantization::none ||
      !head.is_floats()) {
    return head;
  }
  const ValueId weight = head.tensors[0];
  if (width == HeadWidth::eight_bits)
    return quantized(ops::int8_format(ops::kInt8Block), head.product.shape,
                     weights_.convert(ops::QuantizeBlockInt8{}, weight));
  if (graph_.type(weight).dtype != DType::f32) return head;
  return {head.product, weights_.convert(ops::Cast{DType::f16}, weight)};
}

ValueId Matrices::multiply(ValueId x, const Matrix& matrix, ValueId bias) {
  if (matrix.is_floats()) return graph_.add(ops::Linear{}, {x, matrix.tensors[0], bias});
  std::vector<ValueId> inputs{x, bias};
  inputs.insert(inputs.end(), matrix.tensors.begin(), matrix.tensors.end());
  return graph_.add(matrix.product, inputs);
}

Tensor Matrices::expand(const Matrix& matrix) const {
  const WeightFormat& format = matrix.product.format;
  ops::Op op = ops::Cast{DType::f32};
  if (format.family == Family::bytes) op = ops::Int8VectorwiseDequant{};
  if (const std::optional<Quant4> type = find_quant4(format))
    op = ops::Dequantize4Bit{*type, format.group, matrix.product.shape};
  return weights_.evaluate(op, matrix.tensors);
}

}  // namespace anybit::llm
