#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "anybit/core/function_ref.hpp"
#include "anybit/runtime/backend.hpp"

namespace anybit {

/// Validates a tensor node, then prepares and runs it on the backend that `choose` picks.
/// Allocates the outputs unless they are given.
std::vector<Tensor> run_once(const ir::Node& node, std::span<const Tensor> inputs,
                             std::span<const Tensor> outputs,
                             FunctionRef<const Backend&(InputTypes)> choose);

inline Tensor make_scratch(std::size_t bytes, Device* device) {
  return Tensor::empty({DType::u8, {static_cast<std::int64_t>(bytes)}}, device);
}

inline KernelArgs kernel_args(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                              const Tensor& scratch) {
  return {inputs, outputs, scratch.raw(), scratch.device() != nullptr ? &scratch : nullptr};
}

/// Throws unless `output` can take a result of `type` while `inputs` are read.
void check_output(std::string_view who, const Tensor& output, const TensorType& type,
                  std::span<const Tensor> inputs);

}  // namespace anybit
