// What each `Quantization` is: its name, and how a matrix gets into that form.
#pragma once

#include "anybit/llm/model.hpp"
#include "anybit/ops/double_quant.hpp"
#include "io/quantized/bitsandbytes.hpp"

namespace anybit::llm {

/// What was asked for, with `automatic` decided. `survey` is of the model's config alone, in f32.
Quantization choose_quantization(const ModelOptions& options, const ModelInfo& survey);

/// For bitsandbytes' formats. Throws InvalidArgument if it cannot be doubly quantized.
io::LayerFormat layer_format(Quantization quantization, bool double_quant);

/// A matrix's stored tensors, from tensors or from a graph's values. `run(op, inputs)` gives an
/// op's outputs, and `constant(tensor)` makes a `Value`.
template <class Value, class Run, class Constant>
std::vector<Value> quantize_matrix(const io::LayerFormat& format, const Value& weight,
                                   const Run& run, const Constant& constant) {
  const ops::Op op = format.type
                         ? ops::Op(ops::Quantize4Bit{*format.type, io::LayerFormat::kBlocksize})
                         : ops::Int8VectorwiseQuant{};
  std::vector<Value> stored = run(op, std::vector{weight});
  stored.resize(2);  // The codes and the scales. LLM.int8's weights have no outliers.
  return format.double_quant ? ops::double_quantize(stored, constant(dynamic_codebook()), run)
                             : stored;
}

}  // namespace anybit::llm
