#include "runtime/run_once.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace anybit {
namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.bytes() == 0 || b.bytes() == 0) return false;
  if (a.device() != b.device() || (a.device() && a.address().buffer != b.address().buffer))
    return false;
  const auto start = [](const Tensor& tensor) {
    return tensor.device() ? tensor.address().offset
                           : reinterpret_cast<std::uintptr_t>(tensor.raw());
  };
  return start(a) < start(b) + b.bytes() && start(b) < start(a) + a.bytes();
}

void check_anywhere(const ops::Op& op, std::span<const Tensor> inputs) {
  if (std::none_of(inputs.begin(), inputs.end(), [](const Tensor& x) { return x.device(); }))
    return ops::check_values(op, inputs);
  std::vector<Tensor> readable(inputs.begin(), inputs.end());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (ops::inspects(op, i)) readable[i] = inputs[i].to(nullptr);
  }
  ops::check_values(op, readable);
}

/// Runs a kernel of `device` on tensors that may be elsewhere.
void run_across(const ir::Node& node, const Kernel& kernel, Device* device,
                std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  std::vector<Tensor> near;
  for (const Tensor& input : inputs) near.push_back(input.to(device));
  for (const Tensor& output : outputs)
    near.push_back(output.device() == device ? output : Tensor::empty(output.type(), device));
  const std::span results = std::span(near).last(outputs.size());
  const Tensor scratch = make_scratch(kernel.scratch_bytes(), device);
  kernel.run(kernel_args(std::span(near).first(inputs.size()), results, scratch));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].device() != device) copy(results[i], outputs[i]);
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined() && inputs[i].device() != device && ops::updates(node.op, i))
      copy(near[i], inputs[i]);
  }
}

void check_updates_stand_alone(const ir::Node& node, std::span<const Tensor> inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!ops::updates(node.op, i)) continue;
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      if (other == i || !overlap(inputs[i], inputs[other])) continue;
      const auto names = ops::input_names(node.op);
      throw InvalidArgument(
          concat(node.name(), ": ", names[i], " is changed in place, but overlaps ", names[other]));
    }
  }
}

}  // namespace

void check_output(std::string_view who, const Tensor& output, const TensorType& type,
                  std::span<const Tensor> inputs) {
  if (!output.defined() || output.type() != type) {
    throw InvalidArgument(concat(who, ": out is ",
                                 output.defined() ? concat(output.type()) : "missing",
                                 ", but must be ", type));
  }
  if (!output.writable()) throw InvalidArgument(concat(who, ": out is read-only"));
  for (const Tensor& input : inputs) {
    if (overlap(input, output)) throw InvalidArgument(concat(who, ": out overlaps an input"));
  }
}

std::vector<Tensor> run_once(const ir::Node& node, std::span<const Tensor> inputs,
                             std::span<const Tensor> outputs,
                             FunctionRef<const Backend&(InputTypes)> choose) {
  std::vector<std::optional<TensorType>> types = ops::types_of(inputs);
  const OutputTypes output_types = ops::infer(node.op, types);
  std::vector<Tensor> all_inputs(inputs.begin(), inputs.end());
  all_inputs.resize(ops::input_names(node.op).size());
  types.resize(all_inputs.size());
  check_anywhere(node.op, all_inputs);
  check_updates_stand_alone(node, inputs);
  if (!outputs.empty() && outputs.size() != output_types.size()) {
    throw InvalidArgument(
        concat(node.name(), ": got ", outputs.size(), " outputs, but has ", output_types.size()));
  }

  std::vector<Tensor> results(outputs.begin(), outputs.end());
  for (std::size_t i = 0; i < output_types.size(); ++i) {
    if (outputs.empty()) {
      results.push_back(Tensor::empty(output_types[i], inputs.front().device()));
    } else {
      check_output(node.name(), outputs[i], output_types[i], inputs);
    }
  }
  const Backend& backend = choose(types);
  const std::unique_ptr<Kernel> kernel = backend.prepare({node, types, {}});
  const auto is_near = [device = backend.device()](const Tensor& tensor) {
    return !tensor.defined() || tensor.device() == device;
  };
  if (std::all_of(inputs.begin(), inputs.end(), is_near) &&
      std::all_of(results.begin(), results.end(), is_near)) {
    const Tensor scratch = make_scratch(kernel->scratch_bytes(), backend.device());
    kernel->run(kernel_args(all_inputs, results, scratch));
  } else {
    run_across(node, *kernel, backend.device(), all_inputs, results);
  }
  return results;
}

}  // namespace anybit
