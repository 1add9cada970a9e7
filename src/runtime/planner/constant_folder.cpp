#include "runtime/planner/constant_folder.hpp"

#include <algorithm>
#include <utility>

#include "runtime/run_once.hpp"
#include "runtime/weight_store.hpp"

namespace anybit {

ConstantFolder::ConstantFolder(ir::Graph& graph, const std::vector<PlacedNode>& nodes)
    : values_(graph.value_count()) {
  for (std::size_t i = 0; i < values_.size(); ++i) {
    Entry& entry = values_[i];
    entry.data = graph.take_constant({i});
    entry.make = graph.take_maker({i});
    entry.constant = entry.data.defined() || entry.make;
    entry.source_bytes = entry.constant ? graph.type({i}).bytes() : 0;
    if (const std::optional<Digest>& known = graph.info({i}).fingerprint; known && entry.constant)
      entry.fingerprint = fingerprint_of(Tensor::without_data(graph.type({i})), known);
  }
  for (const PlacedNode& placed : nodes) {
    const ir::Node& node = placed.node;
    for (const ir::ValueId input : node.inputs) {
      if (input) ++values_[input.index].readers;
    }
    if (!placed.folded) continue;
    std::optional<Digest> made =
        fingerprint_of(node.op).then(Digest::of(placed.backend->arithmetic()));
    for (const ir::ValueId input : node.inputs) {
      const std::optional<Digest> source = input ? values_[input.index].fingerprint : Digest();
      made = made && source ? std::optional(made->then(*source)) : std::nullopt;
    }
    for (const ir::ValueId output : node.outputs) {
      if (made) made = made->then({});  // Another for each output.
      values_[output.index] = {.constant = true,
                               .producer = &placed,
                               .readers = values_[output.index].readers,
                               .fingerprint = made};
    }
    values_[node.outputs.front().index].source_bytes = source_bytes(node);
  }
}

std::vector<std::optional<Digest>> ConstantFolder::fingerprints(const ir::Node& node) const {
  std::vector<std::optional<Digest>> result(node.inputs.size());
  for (std::size_t i = 0; i < result.size(); ++i) {
    if (is_constant(node.inputs[i])) result[i] = values_[node.inputs[i].index].fingerprint;
  }
  return result;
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
    if (entry.make) entry.data = std::exchange(entry.make, nullptr)();
    if (!entry.data.defined()) {
      const ir::Node& producer = entry.producer->node;
      const auto backend = [&](InputTypes) -> const Backend& { return *entry.producer->backend; };
      std::vector<Tensor> outputs = run_once(producer, take_inputs(producer), {}, backend);
      for (std::size_t j = 0; j < outputs.size(); ++j) {
        values_[producer.outputs[j].index].data = std::move(outputs[j]);
      }
    }
    inputs[i] = --entry.readers == 0 ? std::exchange(entry.data, Tensor()) : entry.data;
  }
  return inputs;
}

}  // namespace anybit
