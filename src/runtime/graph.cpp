#include "anybit/runtime/graph.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"

namespace anybit::ir {

ValueId Graph::define(ValueInfo info) {
  values_.push_back(std::move(info));
  return {values_.size() - 1};
}

const Graph::ValueInfo& Graph::info(ValueId value) const {
  if (value.index >= values_.size()) throw InvalidArgument("graph: the value is not of this graph");
  return values_[value.index];
}

ValueId Graph::input(std::string name, const TensorType& largest) {
  return inputs_.emplace_back(define({Origin::input, largest, {}, std::move(name)}));
}

ValueId Graph::constant(Tensor tensor) {
  if (!tensor.defined()) throw InvalidArgument("graph: a constant must be a defined tensor");
  const TensorType type = tensor.type();
  return define({Origin::constant, type, std::move(tensor), {}});
}

ValueId Graph::constant(const TensorType& type, std::function<Tensor()> make) {
  return define({.origin = Origin::constant, .type = type, .make = std::move(make)});
}

void Graph::set_fingerprint(ValueId value, const Digest& fingerprint) {
  info(value);
  values_[value.index].fingerprint = fingerprint;
}

std::vector<std::optional<TensorType>> Graph::input_types(const Node& node) const {
  std::vector<std::optional<TensorType>> types(node.inputs.size());
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (node.inputs[i]) types[i] = type(node.inputs[i]);
  }
  return types;
}

std::vector<ValueId> Graph::add_node(const ops::Op& op, std::vector<ValueId> inputs) {
  const auto names = ops::input_names(op);
  Node node(op);
  node.inputs = std::move(inputs);
  const OutputTypes types = ops::infer(op, input_types(node));
  node.inputs.resize(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (node.inputs[i] && ops::updates(op, i) && info(node.inputs[i]).origin != Origin::input &&
        std::ranges::count(outputs_, node.inputs[i]) == 0) {
      throw InvalidArgument(
          concat(node.name(), ": ", names[i],
                 " is changed in place, so it must be an input of the graph, or an output"));
    }
  }
  for (const TensorType& type : types) node.outputs.push_back(define({Origin::node, type, {}, {}}));
  return nodes_.emplace_back(std::move(node)).outputs;
}

ValueId Graph::add(const ops::Op& op, std::vector<ValueId> inputs) {
  return add_node(op, std::move(inputs)).front();
}

void Graph::output(ValueId value, std::string name) {
  // A node writes straight into the caller's tensor, so each output needs a node of its own.
  const bool taken = std::find(outputs_.begin(), outputs_.end(), value) != outputs_.end();
  if (taken || info(value).origin != Origin::node) value = add(ops::Identity{}, {value});
  outputs_.push_back(value);
  output_names_.push_back(std::move(name));
}

Tensor Graph::take_constant(ValueId value) {
  info(value);
  return std::exchange(values_[value.index].constant, Tensor());
}

std::function<Tensor()> Graph::take_maker(ValueId value) {
  info(value);
  return std::exchange(values_[value.index].make, nullptr);
}

}  // namespace anybit::ir
