#pragma once

#include <vector>

#include "anybit/ops/op.hpp"

namespace anybit::ops {

/// bitsandbytes' double quantization, of tensors or of a graph's values. It turns the outputs of
/// `Quantize4Bit` into the five inputs of a matrix with nested scales.
///
/// `code` is `dynamic_codebook()`, and `run(op, inputs)` gives an op's outputs. Not API.
template <class Value, class Run>
std::vector<Value> double_quantize(const std::vector<Value>& quantized, const Value& code,
                                   const Run& run) {
  const auto [packed, absmax] = Quantize4Bit::Outputs<Value>{quantized[0], quantized[1]};
  const std::vector<Value> nested =
      run(QuantizeBlockwise{kNestedBlock, /*centred=*/true}, std::vector{absmax, code});
  const auto [codes, scales, offset] =
      QuantizeBlockwise::Outputs<Value>{nested[0], nested[1], nested[2]};
  return {packed, codes, scales, code, offset};
}

}  // namespace anybit::ops
