#include "anybit/ops/product.hpp"

#include "anybit/ops/dense.hpp"
#include "anybit/ops/normalization.hpp"
#include "core/text.hpp"

namespace anybit::ops {

OutputTypes QuantizedMatmul::infer(const Types& in) const {
  if (shape.rank() != 2) reject("shape", concat(shape), "2-D");
  if (bf16_codebook) in.x.of_dtype({DType::bf16});
  check_storage(format, shape, in.matrix);
  return infer_product(in.x, in.bias, depth(), width());
}

OutputTypes QuantizedEmbedding::infer(const Types& in) const {
  if (shape.rank() != 2) reject("shape", concat(shape), "2-D");
  check_storage(format, shape, in.matrix);
  const TensorType table{DType::f32, shape};
  return Embedding{}.infer({{"the table", &table}, in.ids});
}

void QuantizedEmbedding::check_values(std::span<const Tensor> in) const {
  check_rows(name, in[at.ids], shape[0]);
}

std::size_t FusedLinear::count_layers(const Types& in) {
  std::size_t count = 1;
  while (count < kMostLayers && in.layers[count].matrix.codes.given()) ++count;
  return count;
}

OutputTypes FusedLinear::infer(const Types& in) const {
  in.x.of_dtype({DType::f32});
  if (norm != Norm::layer) in.norm_bias.expect_absent("for this norm");
  if (norm == Norm::none) {
    in.norm_weight.expect_absent("without a norm");
  } else {
    LayerNorm{eps}.infer({in.x, in.norm_weight, in.norm_bias});
  }
  const std::size_t count = count_layers(in);
  OutputTypes results;
  for (std::size_t i = 0; i < kMostLayers; ++i) {
    const auto& [bias, matrix] = in.layers[i];
    if (i < count) {
      results.push_back(layers[i].infer({in.x, bias, matrix})[0]);
    } else {
      matrix.codes.expect_absent("after a layer that is");
    }
  }
  in.residual.expect_if_given(results[0]);
  if (!gated) return results;
  if (count != 2 || results[0] != results[1])
    reject("gated", "set", "false unless there are two layers of the same width");
  return results[0];
}

OutputTypes QuantizeInt5::infer(const Types& in) {
  const auto types = storage_types(format, in.x.floating().of_rank(2, 2).shape(), DType::bf16);
  return {types.codes.value_or(TensorType{}), types.scales.value_or(TensorType{})};
}

}  // namespace anybit::ops
