#include "anybit/runtime/backend.hpp"

#include <utility>

#include "core/text.hpp"
#include "runtime/run_once.hpp"
#include "runtime/weight_store.hpp"

namespace anybit {

const TensorType& KernelRequest::type(std::size_t input) const {
  if (input < inputs.size()) {
    if (const std::optional<TensorType>& given = inputs[input]) return *given;
  }
  ops::reject(concat(node.name(), ": ", ops::input_names(node.op)[input]), "missing", "given");
}

std::shared_ptr<const Tensor> KernelRequest::shared_form(const Digest& form,
                                                         std::span<const std::size_t> sources,
                                                         FunctionRef<Tensor()> make) const {
  Digest key = form;
  for (const std::size_t i : sources)
    key = key.then(
        fingerprint_of(constants[i], i < fingerprints.size() ? fingerprints[i] : std::nullopt));
  return share_weights(key, make);
}

std::string Backend::tensor_backend_type() const {
  return std::string(device() != nullptr ? device()->tag() : kHostOwner);
}

std::string Backend::why_not(const ir::Node& /*node*/, InputTypes /*inputs*/) const {
  return "it has no kernel for this op and these types";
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

const Tokens& Backend::check_token_run(const std::vector<Value>& inputs,
                                       const std::optional<BackendState>& prefix_state,
                                       std::int32_t remaining_tokens, const std::string& key) {
  const Tokens* prompt = inputs.size() == 1 ? std::get_if<Tokens>(inputs.data()) : nullptr;
  if (prompt == nullptr)
    throw InvalidArgument("next_token: needs one input, the prompt's token ids");
  if (prompt->empty()) throw InvalidArgument("the prompt is empty");
  if (!prefix_state) return *prompt;
  if (prefix_state->key != key || !prefix_state->data)
    throw InvalidArgument("next_token: prefix_state is of another model");
  const std::int64_t covered = std::ssize(*prompt) - remaining_tokens;
  if (remaining_tokens < 0 || covered < 0 || covered > prefix_state->prefix_len) {
    throw InvalidArgument(concat("next_token: remaining_tokens is ", remaining_tokens, " of ",
                                 prompt->size(), ", but prefix_state does not cover the others"));
  }
  return *prompt;
}

std::vector<std::uint8_t> Backend::export_state(const BackendState& /*state*/) const {
  throw Unsupported(concat("export_state: backend '", name(), "' has no portable state"));
}

std::optional<BackendState> Backend::import_state(const std::vector<std::uint8_t>& /*bytes*/) {
  return std::nullopt;
}

}  // namespace anybit
