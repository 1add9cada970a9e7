#include "runtime/run_once.hpp"

#include <functional>

#include "core/allocator.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  const std::less<> before;
  return a.defined() && b.defined() && a.bytes() != 0 && b.bytes() != 0 &&
         before(a.raw(), b.raw() + b.bytes()) && before(b.raw(), a.raw() + a.bytes());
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
  ops::check_values(node.op, all_inputs);
  check_updates_stand_alone(node, inputs);
  if (!outputs.empty() && outputs.size() != output_types.size()) {
    throw InvalidArgument(
        concat(node.name(), ": got ", outputs.size(), " outputs, but has ", output_types.size()));
  }

  std::vector<Tensor> results(outputs.begin(), outputs.end());
  for (std::size_t i = 0; i < output_types.size(); ++i) {
    if (outputs.empty()) {
      results.push_back(Tensor::empty(output_types[i]));
    } else {
      check_output(node.name(), outputs[i], output_types[i], inputs);
    }
  }
  const std::unique_ptr<Kernel> kernel = choose(types).prepare({node, types, {}});
  const std::shared_ptr<void> scratch = allocate(kernel->scratch_bytes());
  kernel->run({all_inputs, results, static_cast<std::byte*>(scratch.get())});
  return results;
}

}  // namespace anybit
