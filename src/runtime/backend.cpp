#include "anybit/runtime/backend.hpp"

#include <utility>

#include "core/text.hpp"
#include "runtime/run_once.hpp"

namespace anybit {

const TensorType& KernelRequest::type(std::size_t input) const {
  return ops::Operands(node.name(), ops::input_names(node.op), inputs)[input];
}

std::unique_ptr<Kernel> Backend::prepare(const KernelRequest& request) const {
  throw Unsupported(concat(request.node.name(), ": backend '", name(), "' runs no tensor ops"));
}

BackendRunResult Backend::run_with_cache(const ir::Node& node, const std::vector<Value>& inputs,
                                         const std::optional<BackendState>& /*prefix_state*/,
                                         std::int32_t /*remaining_tokens*/) {
  std::vector<Tensor> tensors;
  for (const Value& input : inputs) {
    const auto* tensor = std::get_if<Tensor>(&input);
    if (tensor == nullptr) {
      throw InvalidArgument(concat(node.name(), ": backend '", name(), "' takes no token ids"));
    }
    tensors.push_back(*tensor);
  }
  const auto myself = [&](InputTypes types) -> const Backend& {
    if (supports(node, types)) return *this;
    throw Unsupported(concat(node.name(), ": backend '", name(), "' does not support this node"));
  };
  BackendRunResult result;
  for (Tensor& output : run_once(node, tensors, {}, myself)) {
    result.outputs.emplace_back(std::move(output));
  }
  result.compute_steps = 1;
  return result;
}

std::vector<std::uint8_t> Backend::export_state(const BackendState& /*state*/) const {
  throw Unsupported(concat("export_state: backend '", name(), "' has no portable state"));
}

std::optional<BackendState> Backend::import_state(const std::vector<std::uint8_t>& /*bytes*/) {
  return std::nullopt;
}

}  // namespace anybit
