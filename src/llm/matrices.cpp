#include "llm/matrices.hpp"

#include "anybit/backends/platform.hpp"
#include "core/text.hpp"
#include "llm/lora.hpp"
#include "llm/quantization.hpp"

namespace anybit::llm {
namespace {

/// For each input, its column of the matrix.
Tensor columns_of_inputs(const Tensor& inputs) {
  const std::span<const std::int32_t> of_columns = inputs.span<std::int32_t>();
  std::vector<std::int32_t> columns(static_cast<std::size_t>(std::ranges::max(of_columns) + 1));
  for (std::size_t column = 0; column < of_columns.size(); ++column) {
    if (of_columns[column] >= 0)
      columns[static_cast<std::size_t>(of_columns[column])] = static_cast<std::int32_t>(column);
  }
  return Tensor::from(columns);
}

/// A head of 8 bits errs less than activations of 8 bits would, and no later layer averages that
/// out: on SmolLM2 it was a third of all that `fastest` added to the KL divergence.
Matrix as_table(const Embedding& table, Matrix matrix) {
  Precision& precision = matrix.product.precision;
  if (matrix.product.format.bits == 8 || table.head_needs_16_bits)
    precision = std::min(precision, Precision::fast);
  return matrix;
}

std::vector<ValueId> followed_by(std::vector<ValueId> first, const std::vector<ValueId>& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

}  // namespace

Tensor indices(const Shape& shape, FunctionRef<std::int64_t(std::int64_t)> index) {
  Tensor all = Tensor::empty(DType::i32, shape);
  for (std::int64_t i = 0; std::int32_t& one : all.span<std::int32_t>())
    one = static_cast<std::int32_t>(index(i++));
  return all;
}

// A checkpoint that is already quantized runs as it is stored, its plain layers too.
Matrices::Matrices(Weights& weights, ir::Graph& graph, const ModelOptions& options,
                   io::Method method, ModelInfo& info)
    : weights_(weights),
      graph_(graph),
      info_(info),
      quantization_(method == io::Method::none ? options.quantization : Quantization::none),
      double_quant_(options.double_quant),
      all_as_stored_(io::runs_as_stored(method)) {
  info.quantization = all_as_stored_ ? io::name_of(method) : to_string(quantization_);
  info.already_quantized = all_as_stored_;
  info.precision =
      options.precision.value_or(method == io::Method::gguf ? Precision::fastest : Precision::fast);
}

Matrix Matrices::quantized(const WeightFormat& format, const Shape& shape,
                           std::vector<ValueId> tensors) {
  return {{format, shape, info_.precision}, std::move(tensors)};
}

Matrix Matrices::plain_matrix(ValueId weight, const Shape& shape) const {
  return {{.shape = shape, .precision = info_.precision}, {weight}, {}, true};
}

std::size_t Matrices::bytes_of(const std::vector<ValueId>& tensors) const {
  std::size_t bytes = 0;
  for (const ValueId tensor : tensors) bytes += tensor ? graph_.type(tensor).bytes() : 0;
  return bytes;
}

void Matrices::count_stored(const std::string& module, const std::string& format,
                            const std::vector<ValueId>& tensors) {
  if (counted_modules_.insert(module).second) info_.formats[format] += bytes_of(tensors);
}

void Matrices::count_loaded(const Matrix& matrix) {
  if (counted_codes_.insert(matrix.tensors.front().index).second)
    info_.weight_bytes += bytes_of(matrix.tensors);
}

std::optional<Matrix> Matrices::as_stored(const std::string& module, const Shape& shape) {
  if (const auto known = stored_.find(module); known != stored_.end()) return known->second;
  const std::optional<io::QuantizedLayer> layer = weights_.quantized(module, shape);
  if (!layer) return std::nullopt;
  info_.already_quantized = true;
  if (!all_as_stored_) info_.quantization = layer->name;
  Matrix matrix = quantized(layer->format, layer->shape, weights_.constants(*layer, module));
  matrix.inputs = layer->inputs;
  count_stored(module, layer->name, matrix.tensors);
  return stored_[module] = matrix;
}

ValueId Matrices::plain_weights(const std::string& module, const Shape& shape, Role role) {
  const ValueId weight = weights_.stored(module + ".weight", shape, role);
  count_stored(module, concat(graph_.type(weight).dtype), {weight});
  return weight;
}

Matrix Matrices::quantize(ValueId weight, const Shape& shape) {
  if (quantization_ == Quantization::int5)
    return quantized(ops::QuantizeInt5::format, shape,
                     weights_.convert(ops::QuantizeInt5{}, weight));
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
  const Shape shape{layer.outputs, inputs};
  const Shape stored_shape = layer.transposed ? Shape{inputs, layer.outputs} : shape;
  const ValueId own = weights_.replacement(layer.name + ".weight", stored_shape);
  if (const std::optional<Matrix> stored = own ? std::nullopt : as_stored(layer.name, shape))
    return *stored;

  const Role role = layer.transposed        ? Role::transposed_linear
                    : layer.stays_as_stored ? Role::router
                                            : Role::linear;
  ValueId weight = own ? own : plain_weights(layer.name, stored_shape, role);
  if (layer.transposed) weight = weights_.convert(ops::Transpose{}, weight)[0];
  // A layer that was trained in full is not quantized again.
  if (own || layer.stays_as_stored || quantization_ == Quantization::none)
    return plain_matrix(weight, shape);
  return quantize(weight, shape);
}

Matrix Matrices::of_table(const Embedding& table, const std::string& module) {
  const auto [own, source, trained] = weights_.table(table, module);
  const std::optional<Matrix> stored = own ? std::nullopt : as_stored(source, table.shape);
  if (stored && !trained) return as_table(table, *stored);
  // Each call has a view of its own, so that the pages of a tied head leave memory once it is
  // packed.
  const ValueId weight = own      ? own
                         : stored ? graph_.constant(expand(*stored))
                                  : plain_weights(source, table.shape, Role::plain);
  return plain_matrix(trained ? weights_.with_rows(weight, *trained) : weight, table.shape);
}

// Every stored tensor goes row by row, or is for all rows.
Matrix Matrices::first_rows(Matrix matrix, std::int64_t count) {
  ops::QuantizedMatmul& product = matrix.product;
  product.shape = product.shape.with(0, count);
  const std::vector<ValueId> whole = matrix.tensors;
  const DType floats = graph_.type(whole.size() > 1 && whole[1] ? whole[1] : whole[0]).dtype;
  const auto types = in_order(ops::storage_types(product.format, product.shape, floats));
  for (std::size_t i = 0; i < whole.size(); ++i) {
    const std::optional<TensorType>& type = types.at(i);
    if (!type) continue;
    const ir::Graph::ValueInfo stored = graph_.info(whole[i]);
    matrix.tensors[i] = graph_.constant(*type, [stored, own = *type] {
      return (stored.make ? stored.make() : stored.constant).part(0, own);
    });
  }
  return matrix;
}

Matrix Matrices::narrowed(const Matrix& head, const Embedding& table) {
  if (info_.precision == Precision::exact || info_.quantization == to_string(Quantization::none) ||
      all_as_stored_ || !head.is_plain)
    return head;
  const ValueId weight = head.tensors[0];
  if (!table.head_needs_16_bits)
    return as_table(table, quantized(ops::int8_format(ops::kInt8Block), head.product.shape,
                                     weights_.convert(ops::QuantizeBlockInt8{}, weight)));
  if (graph_.type(weight).dtype != DType::f32) return head;
  return plain_matrix(weights_.convert(ops::Cast{DType::f16}, weight)[0], head.product.shape);
}

ValueId Matrices::multiply(ValueId x, const Matrix& matrix, ValueId bias) {
  count_loaded(matrix);
  x = ordered_for(x, matrix);
  ops::QuantizedMatmul product = matrix.product;
  if (product.format.family == Family::floats && rounds_floats_)
    product = {.shape = product.shape, .precision = Precision::fast, .rounds_floats = true};
  return graph_.add(product, followed_by({x, bias}, matrix.tensors));
}

ValueId Matrices::ordered_for(ValueId x, const Matrix& matrix) {
  if (!matrix.inputs.defined()) return x;
  ValueId& gathered =
      gathered_[{x.index, Digest::of(std::as_bytes(matrix.inputs.span<std::int32_t>()))}];
  if (!gathered) gathered = graph_.add(ops::GatherColumns{}, {x, graph_.constant(matrix.inputs)});
  return gathered;
}

Matrix Matrices::of_stack(const io::ExpertStack& stack, const std::string& label) {
  const io::QuantizedLayer& layer = stack.layer;
  Matrix matrix = quantized(layer.format, layer.shape, weights_.constants(layer, label));
  matrix.inputs = layer.inputs;
  count_stored(label, layer.name, matrix.tensors);
  if (layer.format.family == Family::floats && quantization_ != Quantization::none)
    return quantize(matrix.tensors.front(), layer.shape);
  return matrix;
}

decltype(ops::RoutedMatmul::read_expert) Matrices::expert_reader(
    const io::ExpertStack& stack) const {
  const io::QuantizedLayer& layer = stack.layer;
  const std::int64_t rows = layer.shape[0] / stack.count;
  if (!layer.read_part) return {};
  auto stored = [read = layer.read_part, rows](std::int64_t expert) {
    return read(expert * rows, rows);
  };
  if (layer.format.family != Family::floats || quantization_ == Quantization::none) return stored;
  // One expert by itself must get the codes that it gets in its stack.
  const bool is_in_blocks =
      quantization_ == Quantization::nf4 || quantization_ == Quantization::fp4;
  if (double_quant_ || (is_in_blocks && rows * layer.shape[1] % io::LayerFormat::kBlocksize != 0))
    return {};
  return [stored, quantization = quantization_](std::int64_t expert) {
    const auto run = [](const ops::Op& op, const std::vector<Tensor>& inputs) {
      return host_registry().run(op, inputs);
    };
    const Tensor floats = stored(expert).codes;
    const std::vector<Tensor> both =
        quantization == Quantization::int5
            ? run(ops::QuantizeInt5{}, {floats})
            : quantize_matrix(layer_format(quantization, false), floats, run, std::identity());
    return MatrixInputs<Tensor>{both[0], both[1]};
  };
}

ValueId Matrices::multiply_stack(ValueId x, ValueId chosen, const Matrix& stack, std::int64_t first,
                                 std::int64_t count, ValueId bias) {
  count_loaded(stack);
  const ops::QuantizedMatmul& product = stack.product;
  return graph_.add(
      ops::RoutedMatmul{product.format, product.shape, product.precision, first, count},
      followed_by({ordered_for(x, stack), chosen, bias}, stack.tensors));
}

// Blocks of a quantized layer do not survive a transposition, so its weights become floats.
Matrix Matrices::of_heads(const HeadMatrices& layer) {
  const auto [rows, inputs] = std::pair(layer.shape[0], layer.shape[1]);
  const Shape one = layer.transposed ? Shape{inputs, layer.count} : Shape{layer.count, inputs};
  const Shape shape = one.with(0, layer.heads * one[0]);
  if (const auto ready = weights_.stacked(layer.stacked_name, layer.heads, one))
    return of_stack({0, layer.heads, *ready}, layer.stacked_name);

  const Shape whole{layer.heads * rows, inputs};
  std::optional<Matrix> rounded = as_stored(layer.name, whole);
  ValueId floats = rounded ? ValueId{} : plain_weights(layer.name, whole, Role::linear);
  // Adapters are trained on bitsandbytes' weights, whose blocks go through the whole layer.
  if (!rounded && (quantization_ == Quantization::nf4 || quantization_ == Quantization::fp4))
    rounded = quantize(floats, whole);
  if (rounded) {
    rounded->product.precision = Precision::exact;
    floats = decoded_rows(
        *rounded, graph_.constant(indices({whole[0]}, [](std::int64_t row) { return row; })));
  }
  const std::optional<io::Lora> lora = weights_.lora(layer.name, whole);
  if (lora) floats = with_lora_merged(graph_, floats, *lora, layer.name);
  const auto row_of = [&](std::int64_t i) {
    const auto [head, row] = layer.transposed ? std::pair(i % layer.heads, i / layer.heads)
                                              : std::pair(i / layer.count, i % layer.count);
    return head * rows + layer.first + row;
  };
  const Shape picked = layer.transposed ? Shape{layer.count, layer.heads} : Shape{shape[0]};
  floats = graph_.add(ops::Embedding{graph_.type(floats).dtype},
                      {floats, graph_.constant(indices(picked, row_of))});
  if (layer.transposed)
    floats = graph_.add(ops::Transpose{}, {graph_.add(ops::Reshape{{shape[0]}}, {floats})});
  if (!rounded && !lora && quantization_ != Quantization::none) return quantize(floats, shape);
  if (rounded && info_.precision != Precision::exact)
    floats = graph_.add(ops::Cast{DType::f16}, {floats});
  return plain_matrix(floats, shape);
}

ValueId Matrices::multiply_experts(ValueId x, ValueId chosen, const io::ExpertLayer& layer) {
  const std::string name = concat(layer.name, ".", anybit::to_string(layer.projection));
  if (weights_.only_lists()) {
    const Shape shape{layer.count * layer.shape[0], layer.shape[1]};
    const ValueId stack =
        weights_.list(name + ".weight", {{DType::f32, shape}, Role::linear, layer});
    const ValueId bias =
        layer.like_gpt_oss
            ? weights_.list(name + ".bias", {{DType::f32, {shape[0]}}, Role::plain, layer})
            : ValueId{};
    count_stored(name, concat(DType::f32), {stack});
    return graph_.add(ops::RoutedMatmul{.shape = shape, .count = layer.count},
                      {x, chosen, bias, stack});
  }
  const auto [stacks, biases] = weights_.experts(layer);
  ValueId sum;
  for (const io::ExpertStack& stack : stacks) {
    const Matrix matrix = of_stack(stack, concat(name, " from ", stack.first));
    const ValueId bias =
        biases.defined()
            ? graph_.constant(biases.slice(stack.first * layer.shape[0], matrix.product.shape[0]))
            : ValueId{};
    const ValueId y = multiply_stack(x, chosen, matrix, stack.first, stack.count, bias);
    std::get<ops::RoutedMatmul>(graph_.node_at(graph_.nodes().size() - 1).op).read_expert =
        expert_reader(stack);
    sum = sum ? graph_.add(ops::Add{}, {sum, y}) : y;
  }
  return sum;
}

ValueId Matrices::rows_of(const Matrix& matrix, ValueId ids) {
  if (matrix.is_plain) return graph_.add(ops::Embedding{}, {matrix.tensors[0], ids});
  count_loaded(matrix);
  return decoded_rows(matrix, ids);
}

ValueId Matrices::decoded_rows(const Matrix& matrix, ValueId ids) {
  const ops::QuantizedMatmul& product = matrix.product;
  const ValueId rows =
      graph_.add(ops::QuantizedEmbedding{product.format, product.shape, product.precision},
                 followed_by({ids}, matrix.tensors));
  if (!matrix.inputs.defined()) return rows;
  return graph_.add(ops::GatherColumns{},
                    {rows, graph_.constant(columns_of_inputs(matrix.inputs))});
}

Tensor Matrices::expand(const Matrix& matrix) {
  const WeightFormat& format = matrix.product.format;
  const Shape& shape = matrix.product.shape;
  const auto evaluate = [&](const ops::Op& op) {
    const auto count =
        static_cast<std::ptrdiff_t>(std::min(ops::input_names(op).size(), matrix.tensors.size()));
    return weights_.evaluate(op, {matrix.tensors.begin(), matrix.tensors.begin() + count});
  };
  if (format.family == Family::floats && !matrix.inputs.defined())
    return evaluate(ops::Cast{DType::f32});
  if (format == ops::int8_format()) return evaluate(ops::Int8VectorwiseDequant{});
  if (const std::optional<Quant4> type = find_quant4(format))
    return evaluate(ops::Dequantize4Bit{*type, format.group, shape});

  const Tensor all = indices({shape[0]}, [](std::int64_t row) { return row; });
  Tensor rows = weights_.evaluate(ops::QuantizedEmbedding{format, shape},
                                  followed_by({graph_.constant(all)}, matrix.tensors));
  if (!matrix.inputs.defined()) return rows;
  return host_registry().run(ops::GatherColumns{},
                             std::array{rows, columns_of_inputs(matrix.inputs)})[0];
}

}  // namespace anybit::llm
