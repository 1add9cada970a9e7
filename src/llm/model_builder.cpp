#include "llm/model_builder.hpp"

#include "core/elements.hpp"
#include "core/text.hpp"

namespace anybit::llm {
namespace {

constexpr std::int64_t kLargestSize = std::int64_t{1} << 24;

/// x · factor, in float32.
Tensor scaled(const Tensor& x, double factor) {
  Tensor result = Tensor::empty(DType::f32, x.shape());
  for (std::int64_t i = 0; i < x.size(); ++i) store(result, i, load(x, i) * factor);
  return result;
}

}  // namespace

ModelBuilder::ModelBuilder(Weights& weights, const Registry& registry, const ModelOptions& options,
                           Survey* survey)
    : weights_(weights), registry_(registry), survey_(survey) {
  // A checkpoint that is already quantized runs as it is stored, its plain layers too.
  quantization_ = config()["quantization_config"] ? Quantization::none : options.quantization;
  info_.quantization = quantization_;
  info_.precision = options.precision;
  const TensorType batch{DType::i32, {Model::kBatchTokens}};
  graph_.input("tokens", batch);
  graph_.input("positions", batch);
  graph_.input("start", {DType::i32, {1}});
  graph_.input("wanted_rows", batch);
}

std::int64_t ModelBuilder::size(std::string_view key, std::optional<std::int64_t> fallback) const {
  return config()[key].integer(1, kLargestSize, fallback);
}

void ModelBuilder::refuse_if_set(std::string_view key) const {
  if (config()[key].is_set())
    throw Unsupported(concat(config()[key].describe(), ", which is not supported"));
}

ValueId ModelBuilder::stored(const std::string& name, const Shape& shape, Role role) {
  if (survey_ == nullptr) return constant(weights_.stored(name, shape));
  const TensorType type{weights_.stored_dtype(name, shape), shape};
  (*survey_)[name] = {type, role};
  return graph_.input(name, type);
}

ValueId ModelBuilder::dense(const std::string& name, const Shape& shape) {
  const std::optional<Tensor> own = weights_.replacement(name, shape);
  return own ? constant(*own) : stored(name, shape);
}

std::vector<ValueId> ModelBuilder::convert(const ops::Op& op, ValueId weight) {
  // A mapped view is read-only. Tensors that a file leaves misaligned, as GPT-2's does, are copies,
  // and keeping them all until planning would hold the whole checkpoint in memory.
  if (!graph_.info(weight).constant.writable()) return graph_.add_node(op, {weight});
  const Tensor data = graph_.take_constant(weight);
  std::vector<ValueId> results;
  for (Tensor& result : registry_.run(op, {&data, 1}))
    results.push_back(constant(std::move(result)));
  return results;
}

ValueId ModelBuilder::vector(const std::string& name, std::int64_t size) {
  return add(ops::Cast{DType::f32}, {dense(name, {size})});
}

ValueId ModelBuilder::embedding(const Embedding& table, ValueId ids) {
  const std::string name = table.name + ".weight";
  std::optional<Tensor> own = weights_.replacement(name, table.shape);
  if (!own && table.tied_to_head)
    own = weights_.replacement("lm_head.weight", table.shape, io::Adapter::Saved::in_place);
  const ValueId rows =
      add(ops::Embedding{}, {own ? constant(*own) : stored(name, table.shape), ids});
  const std::optional<io::Lora> lora = weights_.lora(table.name, {table.shape[1], table.shape[0]});
  if (!lora) return rows;
  return add_lora(
      rows, add(ops::Embedding{}, {convert(ops::Transpose{}, constant(lora->a))[0], ids}), *lora);
}

ValueId ModelBuilder::add_lora(ValueId y, ValueId narrow, const io::Lora& lora) {
  const ValueId bias = lora.bias.defined() ? constant(scaled(lora.bias, lora.scale)) : ValueId{};
  return add(ops::Add{},
             {y, add(ops::Linear{}, {narrow, constant(scaled(lora.b, lora.scale)), bias})});
}

ValueId ModelBuilder::adapted(ValueId x, ValueId y, const std::string& module) {
  const std::optional<io::Lora> lora = weights_.lora(module, {width_of(y), width_of(x)});
  return lora ? add_lora(y, add(ops::Linear{}, {x, constant(lora->a)}), *lora) : y;
}

ValueId ModelBuilder::as_stored(ValueId x, ValueId bias, const io::QuantizedLayer& layer,
                                const Shape& shape) {
  std::vector<ValueId> inputs{x, bias};
  for (const Tensor& tensor : layer.tensors) inputs.push_back(constant(tensor));
  info_.already_quantized = true;
  if (!layer.type) {
    info_.quantization = Quantization::int8;
    return add(ops::Matmul8Bit{info_.precision}, inputs);
  }
  info_.quantization = layer.type == Quant4::nf4 ? Quantization::nf4 : Quantization::fp4;
  return add(ops::Matmul4Bit{*layer.type, layer.blocksize, shape, info_.precision}, inputs);
}

ValueId ModelBuilder::product(ValueId x, const LinearLayer& layer) {
  const Shape shape{layer.outputs, width_of(x)};
  const Shape stored_shape = layer.transposed ? Shape{shape[1], shape[0]} : shape;
  const ValueId bias = layer.bias ? vector(layer.name + ".bias", layer.outputs) : ValueId{};
  // A layer that was trained in full is not quantized again.
  const std::optional<Tensor> own = weights_.replacement(layer.name + ".weight", stored_shape);
  if (const auto quantized = own ? std::nullopt : weights_.quantized(layer.name, shape))
    return as_stored(x, bias, *quantized, shape);

  ValueId weight = own ? constant(*own)
                       : stored(layer.name + ".weight", stored_shape,
                                layer.transposed ? Role::transposed_linear : Role::linear);
  if (layer.transposed) weight = convert(ops::Transpose{}, weight)[0];
  if (own || quantization_ == Quantization::none) return add(ops::Linear{}, {x, weight, bias});

  if (quantization_ == Quantization::int8) {
    // LLM.int8's weights. Its outlier columns are found across a batch, which would make a token's
    // logits depend on its neighbours; this product is more accurate and needs none.
    const std::vector<ValueId> codes = convert(ops::Int8VectorwiseQuant{}, weight);
    return add(ops::Matmul8Bit{info_.precision}, {x, bias, codes[0], codes[1]});
  }
  const Quant4 type = quantization_ == Quantization::nf4 ? Quant4::nf4 : Quant4::fp4;
  constexpr std::int64_t kBlocksize = io::LayerFormat::kBlocksize;
  const std::vector<ValueId> codes = convert(ops::Quantize4Bit{type, kBlocksize}, weight);
  return add(ops::Matmul4Bit{type, kBlocksize, shape, info_.precision},
             {x, bias, codes[0], codes[1]});
}

ValueId ModelBuilder::linear(ValueId x, const LinearLayer& layer) {
  const ValueId y = product(x, layer);  // First, since it checks the sizes.
  if (!only_wanted_rows_) info_.weights_per_token += layer.outputs * width_of(x);
  return adapted(x, y, layer.name);
}

ValueId ModelBuilder::rms_norm(ValueId x, const std::string& name, float eps) {
  return add(ops::RmsNorm{eps}, {x, vector(name + ".weight", width_of(x))});
}

ValueId ModelBuilder::layer_norm(ValueId x, const std::string& name, float eps) {
  return add(ops::LayerNorm{eps},
             {x, vector(name + ".weight", width_of(x)), vector(name + ".bias", width_of(x))});
}

ValueId ModelBuilder::activation(ValueId x, const io::Json& name, const std::string& fallback) {
  const std::string text = name.string(fallback);
  const auto is = [&](std::string_view known) { return equal_ignoring_case(text, known); };
  if (is("silu") || is("swish")) return add(ops::Silu{}, {x});
  if (is("relu")) return add(ops::Relu{}, {x});
  if (is("gelu")) return add(ops::Gelu{}, {x});
  if (is("gelu_new") || is("gelu_pytorch_tanh") || is("gelu_fast")) {
    return add(ops::Gelu{.tanh_approximation = true}, {x});
  }
  throw Unsupported(concat(name.describe(),
                           ", but the supported activations are: silu, swish, relu, "
                           "gelu, gelu_new, gelu_pytorch_tanh, gelu_fast"));
}

ValueId ModelBuilder::attention(const ops::Attention& op, const std::array<ValueId, 3>& qkv,
                                std::int64_t head_size) {
  const DType dtype = info_.precision == Precision::fast ? DType::f16 : DType::f32;
  const std::int64_t pages = ceil_div(info_.context_length, ops::kPageTokens);
  const std::int64_t kv_heads = width_of(qkv[1]) / head_size;
  info_.key_page = {dtype, {1, kv_heads, head_size, ops::kPageTokens}};
  ++info_.layers;
  const ValueId keys = graph_.input("key_cache", {dtype, info_.key_page.shape.with(0, pages)});
  const ValueId values =
      graph_.input("value_cache", {dtype, {pages, kv_heads, ops::kPageTokens, head_size}});
  return add(op, {qkv[0], qkv[1], qkv[2], keys, values, graph_.inputs()[GraphInputs::kStart]});
}

ValueId ModelBuilder::wanted_rows(ValueId x) {
  only_wanted_rows_ = true;
  return add(ops::Embedding{}, {x, graph_.inputs()[GraphInputs::kWantedRows]});
}

void ModelBuilder::head(ValueId x, const Embedding& table, HeadWidth width) {
  info_.vocab_size = table.shape[0];
  graph_.output(adapted(x, head_product(x, table, width), "lm_head"));
}

ValueId ModelBuilder::head_product(ValueId x, const Embedding& table, HeadWidth width) {
  std::optional<Tensor> own = weights_.replacement("lm_head.weight", table.shape);
  if (const auto quantized = own ? std::nullopt : weights_.quantized("lm_head", table.shape))
    return as_stored(x, {}, *quantized, table.shape);
  // As in transformers, a head that the checkpoint has counts for more than the config's tie.
  const bool tied = table.tied_to_head && !weights_.is_stored("lm_head.weight");
  const std::string name = (tied ? table.name : "lm_head") + ".weight";
  if (!own && tied) own = weights_.replacement(name, table.shape, io::Adapter::Saved::in_place);
  // A view of its own, even when tied: its pages leave memory once the head is packed.
  ValueId weight = own ? constant(*own) : stored(name, table.shape);

  const bool narrow =
      info_.precision == Precision::fast && info_.quantization != Quantization::none;
  if (narrow && width == HeadWidth::eight_bits) {
    const std::vector<ValueId> codes = convert(ops::QuantizeBlockInt8{}, weight);
    return add(ops::Matmul8Bit{Precision::fast}, {x, {}, codes[0], codes[1]});
  }
  if (narrow && graph_.type(weight).dtype == DType::f32)
    weight = convert(ops::Cast{DType::f16}, weight)[0];
  return add(ops::Linear{}, {x, weight});
}

}  // namespace anybit::llm
