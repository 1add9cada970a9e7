#include "quantize/stages.hpp"

#include <algorithm>
#include <numeric>

#include "llm/batch_inputs.hpp"

namespace anybit::quantizer {
namespace {

using ir::ValueId;

/// The node that gives each value, if any does.
std::vector<const ir::Node*> producers_in(const ir::Graph& graph) {
  std::vector<const ir::Node*> producers(graph.value_count());
  for (const ir::Node& node : graph.nodes()) {
    for (const ValueId output : node.outputs) producers[output.index] = &node;
  }
  return producers;
}

/// Of the tensor that a value is, also if that is stored transposed.
const std::string& name_of(const ir::Graph& graph, std::span<const ir::Node* const> producers,
                           ValueId value) {
  const ir::Node* node = producers[value.index];
  return graph
      .info(node != nullptr && std::holds_alternative<ops::Transpose>(node->op) ? node->inputs[0]
                                                                                : value)
      .name;
}

std::optional<Use> use_in(const ir::Node& node, const ir::Graph& graph,
                          std::span<const ir::Node* const> producers, ValueId tokens) {
  const auto name = [&](std::size_t input) {
    return name_of(graph, producers, node.inputs[input]);
  };
  if (constexpr auto kAt = ops::QuantizedMatmul::at;
      std::holds_alternative<ops::QuantizedMatmul>(node.op))
    return Use{name(kAt.matrix.codes), node.inputs[kAt.x]};
  if (constexpr auto kAt = ops::RoutedMatmul::at;
      std::holds_alternative<ops::RoutedMatmul>(node.op)) {
    const std::vector<ValueId>& choice = producers[node.inputs[kAt.experts].index]->outputs;
    return Use{name(kAt.matrix.codes), node.inputs[kAt.x], choice[0], choice[1],
               std::get<ops::RoutedMatmul>(node.op).count};
  }
  if (std::holds_alternative<ops::Embedding>(node.op) && node.inputs[1] == tokens)
    return Use{name(0)};
  return std::nullopt;
}

/// Copies into a new graph what some values of the whole one follow from.
struct Excerpt {
  Source& source;
  const std::map<std::string, Tensor>& others;
  const ir::Graph& whole = source.graph();
  std::vector<const ir::Node*> producers = producers_in(whole);
  ir::Graph graph = {};
  std::map<std::size_t, ValueId> copies = {};
  std::vector<ValueId> inputs = {};

  ValueId as_input(ValueId value) {
    inputs.push_back(value);
    return copies[value.index] = graph.input("", whole.type(value));
  }

  ValueId copy_of(ValueId value) {  // NOLINT(misc-no-recursion): a stage has few nodes.
    if (!value) return value;
    if (const auto known = copies.find(value.index); known != copies.end()) return known->second;
    if (const std::string& name = name_of(whole, producers, value); source.survey().contains(name))
      return copies[value.index] =
                 graph.constant(others.contains(name) ? others.at(name) : source.read(name));
    const ir::Graph::ValueInfo& info = whole.info(value);
    if (info.origin == ir::Graph::Origin::constant)
      return copies[value.index] = graph.constant(info.constant);
    if (info.origin == ir::Graph::Origin::input) return as_input(value);

    const ir::Node& node = *producers[value.index];
    std::vector<ValueId> own;
    own.reserve(node.inputs.size());
    for (const ValueId input : node.inputs) own.push_back(copy_of(input));
    ops::Op op = node.op;
    // As in `rough_product`.
    if (auto* product = std::get_if<ops::QuantizedMatmul>(&op))
      *product = {.shape = product->shape, .precision = Precision::fast, .rounds_floats = true};
    const std::vector<ValueId> outputs = graph.add_node(op, own);
    for (std::size_t i = 0; i < outputs.size(); ++i) copies[node.outputs[i].index] = outputs[i];
    return copies.at(value.index);
  }
};

/// An `llm::Input`, or a layer's state, for a text by itself with all its rows wanted.
Tensor input_for(const ir::Graph::ValueInfo& declared, const Tokens& tokens) {
  using llm::Input;
  const auto& [dtype, shape] = declared.type;
  const std::optional<Input> input = llm::find_input(declared.name);
  if (input == Input::tokens) return Tensor::from(tokens);
  if (!input) {
    const std::int64_t slots =
        declared.name == "cells" ? 1 : ops::KvLayout::pages_for(std::ssize(tokens));
    return Tensor::empty(dtype, shape.with(0, slots));
  }
  Tensor numbers = Tensor::zeros(dtype, shape.with(0, shape.rank() == 1 ? std::ssize(tokens) : 1));
  const std::span<std::int32_t> all = numbers.span<std::int32_t>();
  if (input == Input::positions || input == Input::places || input == Input::wanted_rows ||
      shape.rank() == 2)
    std::iota(all.begin(), all.end(), 0);
  if (input == Input::from_cells) all.front() = -1;
  return numbers;
}

}  // namespace

std::vector<Stage> cut_into_stages(const Source& source, Cut cut) {
  const ir::Graph& graph = source.graph();
  const std::vector<const ir::Node*> producers = producers_in(graph);
  std::vector<const ir::Node*> last_reader(graph.value_count());
  for (const ir::Node& node : graph.nodes()) {
    for (const ValueId input : node.inputs) {
      if (input) last_reader[input.index] = &node;
    }
  }

  // Only what follows from the tokens is handed on. The rest is as cheap to compute again.
  const ValueId tokens = *std::ranges::find(graph.inputs(), llm::Input::tokens, [&](ValueId input) {
    return llm::find_input(graph.info(input).name);
  });
  std::vector<ValueId> alive;
  std::vector<Stage> stages(1);
  const auto begin_stage = [&] {
    stages.back().handed_on = alive;
    stages.push_back({alive, {}, {}});
  };
  const auto is_taken = [&](ValueId value) {
    return !value || std::ranges::count(stages.back().taken, value) != 0;
  };
  for (const ir::Node& node : graph.nodes()) {
    const auto is_alive = [&](ValueId value) {
      return value == tokens || std::ranges::count(alive, value) != 0;
    };
    if (std::ranges::none_of(node.inputs, is_alive)) continue;
    if (const std::optional<Use> use = use_in(node, graph, producers, tokens);
        use && source.survey().at(use->name).role != llm::Role::router) {
      if (cut == Cut::before_products && !(is_taken(use->input) && is_taken(use->experts)))
        begin_stage();
      stages.back().uses.push_back(*use);
    }
    alive.insert(alive.end(), node.outputs.begin(), node.outputs.end());
    std::erase_if(alive, [&](ValueId value) { return last_reader[value.index] <= &node; });

    std::vector<Use>& uses = stages.back().uses;
    if (!std::holds_alternative<ops::Add>(node.op) || uses.empty()) continue;
    const ir::Node* term = producers[node.inputs[1].index];
    const std::optional<Use> added =
        term != nullptr ? use_in(*term, graph, producers, tokens) : std::nullopt;
    if (added && !added->experts && added->name == uses.back().name && is_taken(node.inputs[0]))
      uses.back().residual = node.inputs[0];
    stages.back().has_sum = true;
    if (cut == Cut::after_sums) begin_stage();
  }
  stages.back().handed_on = graph.outputs();
  return stages;
}

StageRunner::StageRunner(Source& source, const Stage& stage, std::vector<ValueId> wanted,
                         const std::map<std::string, Tensor>& others)
    : wanted_(std::move(wanted)), whole_(source.graph()) {
  Excerpt excerpt{source, others};
  for (const ValueId value : stage.taken) excerpt.as_input(value);
  for (const ValueId value : wanted_)
    excerpt.graph.output(excerpt.graph.add(ops::Identity{}, {excerpt.copy_of(value)}));
  inputs_ = excerpt.inputs;
  executor_.emplace(std::make_shared<const Plan>(std::move(excerpt.graph), host_registry()));
}

std::map<std::size_t, Tensor> StageRunner::run(const Stream& stream) {
  std::vector<Tensor> inputs;
  for (const ValueId input : inputs_) {
    const auto carried = stream.carried.find(input.index);
    inputs.push_back(carried != stream.carried.end()
                         ? carried->second
                         : input_for(whole_.info(input), stream.tokens));
  }
  const std::vector<Tensor> outputs =
      executor_->run(inputs);  // NOLINT(bugprone-unchecked-optional-access)
  std::map<std::size_t, Tensor> results;
  for (std::size_t i = 0; i < outputs.size(); ++i) results[wanted_[i].index] = outputs[i];
  return results;
}

}  // namespace anybit::quantizer
