#include "llm/model_builder.hpp"

#include "core/text.hpp"

namespace anybit::llm {
namespace {

/// The block size that `transformers` quantizes with.
constexpr std::int64_t kBlocksize = 64;
constexpr std::int64_t kLargestSize = std::int64_t{1} << 24;

}  // namespace

ModelBuilder::ModelBuilder(const io::Checkpoint& checkpoint, const Registry& registry,
                           const ModelOptions& options)
    : checkpoint_(checkpoint), registry_(registry) {
  info_.quantization = options.quantization;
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

std::string ModelBuilder::prefix_of(const std::string& prefix, const std::string& name) const {
  return checkpoint_.has(name) ? "" : prefix;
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
  return add(ops::Cast{DType::f32}, {constant(checkpoint_.weights(name, {size}))});
}

ValueId ModelBuilder::embedding(const std::string& name, const Shape& shape, ValueId ids) {
  return add(ops::Embedding{}, {constant(checkpoint_.weights(name + ".weight", shape)), ids});
}

ValueId ModelBuilder::linear(ValueId x, const LinearLayer& layer) {
  const Shape shape{layer.outputs, width_of(x)};
  ValueId weight = constant(checkpoint_.weights(
      layer.name + ".weight", layer.transposed ? Shape{shape[1], shape[0]} : shape));
  if (layer.transposed) weight = convert(ops::Transpose{}, weight)[0];
  const ValueId bias = layer.bias ? vector(layer.name + ".bias", layer.outputs) : ValueId{};
  if (info_.quantization == Quantization::none) return add(ops::Linear{}, {x, weight, bias});

  if (info_.quantization == Quantization::int8) {
    // LLM.int8's weights. Its outlier columns are found across a batch, which would make a token's
    // logits depend on its neighbours; this product is more accurate and needs none.
    const std::vector<ValueId> stored = convert(ops::Int8VectorwiseQuant{}, weight);
    return add(ops::Matmul8Bit{info_.precision}, {x, bias, stored[0], stored[1]});
  }
  const Quant4 type = info_.quantization == Quantization::nf4 ? Quant4::nf4 : Quant4::fp4;
  const std::vector<ValueId> stored = convert(ops::Quantize4Bit{type, kBlocksize}, weight);
  return add(ops::Matmul4Bit{type, kBlocksize, shape, info_.precision},
             {x, bias, stored[0], stored[1]});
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
  return add(ops::Embedding{}, {x, graph_.inputs()[GraphInputs::kWantedRows]});
}

void ModelBuilder::head(ValueId x, const std::string& embedding, bool tied, HeadWidth width) {
  info_.vocab_size = size("vocab_size");
  const std::string name = (tied ? embedding : "lm_head") + ".weight";
  // A view of its own, even when tied: its pages leave memory once the head is packed.
  ValueId weight = constant(checkpoint_.weights(name, {info_.vocab_size, width_of(x)}));
  const bool narrow =
      info_.precision == Precision::fast && info_.quantization != Quantization::none;
  if (narrow && width == HeadWidth::eight_bits) {
    const std::vector<ValueId> stored = convert(ops::QuantizeBlockInt8{}, weight);
    return graph_.output(add(ops::Matmul8Bit{Precision::fast}, {x, {}, stored[0], stored[1]}));
  }
  if (narrow && graph_.type(weight).dtype == DType::f32)
    weight = convert(ops::Cast{DType::f16}, weight)[0];
  graph_.output(add(ops::Linear{}, {x, weight}));
}

}  // namespace anybit::llm
