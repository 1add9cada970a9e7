#include "runtime/constant_folder.hpp"

#include <algorithm>
#include <utility>

namespace anybit {

ConstantFolder::ConstantFolder(ir::Graph& graph, const Registry& registry)
    : registry_(registry), values_(graph.value_count()) {
  for (std::size_t i = 0; i < values_.size(); ++i) {
    Entry& entry = values_[i];
    entry.data = graph.take_constant({i});
    entry.constant = entry.data.defined();
    entry.source_bytes = entry.constant ? entry.data.bytes() : 0;
  }
  const std::vector<ir::ValueId>& results = graph.outputs();
  for (const ir::Node& node : graph.nodes()) {
    // An output of the graph has to be written on every run.
    bool foldable = std::find_first_of(node.outputs.begin(), node.outputs.end(), results.begin(),
                                       results.end()) == node.outputs.end();
    for (const ir::ValueId input : node.inputs) {
      if (!input) continue;
      ++values_[input.index].readers;
      foldable = foldable && is_constant(input);
    }
    if (!foldable) continue;
    for (const ir::ValueId output : node.outputs) {
      values_[output.index].constant = true;
      values_[output.index].producer = &node;
    }
    values_[node.outputs.front().index].source_bytes = source_bytes(node);
  }
}

std::size_t ConstantFolder::source_bytes(const ir::Node& node) const {
  std::size_t bytes = 0;
  for (const ir::ValueId input : node.inputs) {
    if (is_constant(input)) bytes += values_[input.index].source_bytes;
  }
  return bytes;
}

std::vector<Tensor> ConstantFolder::take_inputs(const ir::Node& node) {
  std::vector<Tensor> inputs(node.inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!is_constant(node.inputs[i])) continue;
    Entry& entry = values_[node.inputs[i].index];
    if (!entry.data.defined()) {
      const ir::Node& producer = *entry.producer;
      std::vector<Tensor> outputs = registry_.run(producer.op, take_inputs(producer));
      for (std::size_t j = 0; j < outputs.size(); ++j) {
        values_[producer.outputs[j].index].data = std::move(outputs[j]);
      }
    }
    inputs[i] = --entry.readers == 0 ? std::exchange(entry.data, Tensor()) : entry.data;
  }
  return inputs;
}

}  // namespace anybit
