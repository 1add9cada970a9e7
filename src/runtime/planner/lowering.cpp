#include <algorithm>
#include <utility>

#include "ops/product_parts.hpp"
#include "runtime/planner/rewrites.hpp"

namespace anybit {
namespace {

using ir::ValueId;
using Values = std::vector<ValueId>;

// Each `lower` adds the parts of a fused op to the graph, and gives the values that stand for the
// node's outputs.

Values lower(const ops::FusedLinear& op, const ir::Node& node, ir::Graph& graph) {
  const auto in = ops::filled<ops::FusedLinear::Inputs<ValueId>>(
      [&](std::size_t i) { return node.inputs[i]; },
      std::make_index_sequence<ops::FusedLinear::inputs.size()>());
  ValueId h = in.x;
  if (op.norm == Norm::rms) h = graph.add(ops::RmsNorm{op.eps}, {h, in.norm_weight});
  if (op.norm == Norm::layer)
    h = graph.add(ops::LayerNorm{op.eps}, {h, in.norm_weight, in.norm_bias});
  Values y;
  for (const auto& [bias, matrix] : in.layers) {
    if (!matrix.codes) break;
    const auto inputs = ops::in_order<ValueId>({h, bias, matrix});
    y.push_back(graph.add(op.layers[y.size()], {inputs.begin(), inputs.end()}));
  }
  if (op.activation != Activation::none) y[0] = graph.add(ops::op_of(op.activation), {y[0]});
  if (op.gated) y = {graph.add(ops::Mul{}, y)};
  if (in.residual) y[0] = graph.add(ops::Add{}, {y[0], in.residual});
  return y;
}

Values lower(const ops::PagedAttention& op, const ir::Node& node, ir::Graph& graph) {
  constexpr auto kAt = ops::PagedAttention::at;
  Values in = node.inputs;
  const ValueId table = std::exchange(in[kAt.rotation], {});
  if (!table) return {};
  for (const std::size_t i : {kAt.q, kAt.k}) in[i] = graph.add(ops::Rope{}, {in[i], table});
  return {graph.add(op, in)};
}

Values lower(const ops::AddLora& op, const ir::Node& node, ir::Graph& graph) {
  constexpr auto kAt = ops::AddLora::at;
  if (!op.single) return {};
  ValueId x = node.inputs[kAt.x];
  for (const ValueId matrix : {node.inputs[kAt.a], node.inputs[kAt.b]})
    x = graph.add(ops::QuantizedMatmul{.shape = graph.type(matrix).shape}, {x, {}, matrix});
  return {graph.add(ops::Add{}, {node.inputs[kAt.y], x})};
}

/// The nodes that say the same in smaller ops, and write the same outputs; none if there are none.
std::vector<ir::Node> lowered(const ir::Node& node, ir::Graph& graph) {
  const Values results = std::visit(
      [&](const auto& op) -> Values {
        if constexpr (requires { lower(op, node, graph); }) return lower(op, node, graph);
        return {};
      },
      node.op);
  std::vector<ir::Node> nodes = graph.take_nodes();
  for (ir::Node& part : nodes) {
    for (std::size_t i = 0; i < results.size(); ++i)
      std::replace(part.outputs.begin(), part.outputs.end(), results[i], node.outputs[i]);
  }
  return nodes;
}

class Placer {
 public:
  Placer(ir::Graph& graph, const Registry& registry) : graph_(graph), registry_(registry) {
    for (std::size_t i = 0; i < graph.value_count(); ++i)
      constant_.push_back(graph.info({i}).origin == ir::Graph::Origin::constant);
  }

  void place(const ir::Node& node, const std::vector<std::string>& stands_for = {}) {
    const bool folded = folds(node);
    if (!folded && is_better_lowered(node)) {
      for (const ir::Node& part : lowered(node, graph_)) place(part, {std::string(node.name())});
      return;
    }
    PlacedNode& placed = nodes.emplace_back(PlacedNode{node, nullptr, {}, folded, stands_for});
    for (const ValueId output : node.outputs) constant_[output.index] = folded;
    placed.backend = registry_.select(node, graph_.input_types(node), &placed.declined);
  }

  std::vector<PlacedNode> nodes;

 private:
  bool folds(const ir::Node& node) {
    constant_.resize(graph_.value_count());
    // An output of the graph has to be written on every run.
    return std::ranges::find_first_of(node.outputs, graph_.outputs()) == node.outputs.end() &&
           std::ranges::all_of(node.inputs,
                               [&](ValueId input) { return !input || constant_[input.index]; });
  }

  /// Whether a backend that is asked before the one that would take the node can do a part of it.
  bool is_better_lowered(const ir::Node& node) {
    const auto types = graph_.input_types(node);
    for (const Registry::Entry& entry : registry_.entries()) {
      if (entry.use != Registry::Use::always) continue;
      if (runs_itself(*entry.backend, node, types)) return false;
      if (runs_a_part(*entry.backend, node)) return true;
      if (entry.backend->supports(node, types)) return false;
    }
    return false;
  }

  bool runs_a_part(const Backend& backend, const ir::Node& node) {
    return std::ranges::any_of(lowered(node, graph_), [&](const ir::Node& part) {
      return runs_itself(backend, part, graph_.input_types(part)) || runs_a_part(backend, part);
    });
  }

  ir::Graph& graph_;
  const Registry& registry_;
  /// By value.
  std::vector<bool> constant_;
};

}  // namespace

std::vector<PlacedNode> place_nodes(ir::Graph& graph, const Registry& registry) {
  Placer placer(graph, registry);
  for (const ir::Node& node : graph.take_nodes()) placer.place(node);
  return std::move(placer.nodes);
}

}  // namespace anybit
