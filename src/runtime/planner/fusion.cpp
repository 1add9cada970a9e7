// From each product outwards: its siblings, the norm before them, and what follows.
//
//   x ─ norm ─┬─ product ─ activation ─ mul ─ add ─
//             ├─ product ────────────────┘     │
//             └─ product                    residual
//
// Attention takes the `rope` of its queries and of its keys.
//
// A node joins only if it is on the same backend, and nothing outside reads what would vanish.
#include <algorithm>
#include <utility>

#include "ops/product_parts.hpp"
#include "runtime/planner/rewrites.hpp"

namespace anybit {
namespace {

using ir::ValueId;
using Fused = ops::FusedLinear;
using Product = ops::QuantizedMatmul;

class Fuser {
 public:
  Fuser(const ir::Graph& graph, std::vector<PlacedNode> nodes)
      : graph_(graph),
        nodes_(std::move(nodes)),
        gone_(nodes_.size()),
        values_(graph.value_count()) {
    for (std::size_t i = 0; i < values_.size(); ++i)
      values_[i].constant = graph.info({i}).origin == ir::Graph::Origin::constant;
    for (const ValueId output : graph.outputs()) values_[output.index].is_result = true;
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      const ir::Node& node = nodes_[i].node;
      for (std::size_t j = 0; j < node.inputs.size(); ++j) {
        if (!node.inputs[j]) continue;
        values_[node.inputs[j].index].readers.push_back(i);
        values_[node.inputs[j].index].changes |= ops::updates(node.op, j);
      }
      for (const ValueId output : node.outputs) {
        values_[output.index].producer = i;
        values_[output.index].constant = nodes_[i].folded;
      }
    }
  }

  std::vector<PlacedNode> run() && {
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      if (is_product(i, i)) fuse_from(i);
      if (std::holds_alternative<ops::PagedAttention>(nodes_[i].node.op)) take_ropes(i);
    }
    std::vector<PlacedNode> kept;
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      if (!gone_[i]) kept.push_back(std::move(nodes_[i]));
    }
    return kept;
  }

 private:
  struct Value {
    std::optional<std::size_t> producer;
    std::vector<std::size_t> readers;
    bool constant = false;
    bool is_result = false;
    /// A node changes it in place, so its readers cannot be moved.
    bool changes = false;
  };

  /// A fused node in the making.
  struct Candidate {
    Fused op;
    std::vector<ValueId> inputs = std::vector<ValueId>(Fused::inputs.size());
    std::vector<ValueId> outputs;
    /// The nodes that it stands for. The first is its first product.
    std::vector<std::size_t> members;
    /// The member whose place in the order it takes.
    std::size_t place;
  };

  /// Whether node `index` is free to join node `first`.
  bool can_join(std::size_t index, std::size_t first) const {
    const PlacedNode& placed = nodes_[index];
    return !gone_[index] && !placed.folded && placed.backend == nodes_[first].backend &&
           std::ranges::none_of(placed.node.inputs,
                                [&](ValueId v) { return v && values_[v.index].changes; });
  }

  /// Whether the node's inputs but one are constants.
  bool varies_only_in(const ir::Node& node, std::size_t input) const {
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (i != input && node.inputs[i] && !values_[node.inputs[i].index].constant) return false;
    }
    return true;
  }

  bool is_product(std::size_t index, std::size_t first) const {
    const ir::Node& node = nodes_[index].node;
    if (!can_join(index, first) || !std::holds_alternative<Product>(node.op)) return false;
    const ValueId x = node.inputs[Product::at.x];
    return varies_only_in(node, Product::at.x) && graph_.type(x).dtype == DType::f32 &&
           !values_[x.index].constant;
  }

  /// The one node that reads the value, if that can join.
  std::optional<std::size_t> only_reader(ValueId id, const Candidate& c) const {
    const Value& value = values_[id.index];
    if (value.is_result || value.readers.size() != 1 || !can_join(value.readers[0], c.members[0]))
      return std::nullopt;
    return value.readers[0];
  }

  void take_product(Candidate& c, std::size_t index) const {
    const ir::Node& node = nodes_[index].node;
    const auto& [bias, matrix] = Fused::at.layers[c.outputs.size()];
    const auto to = ops::in_order<std::size_t>({Fused::at.x, bias, matrix});
    for (std::size_t i = 0; i < to.size(); ++i) c.inputs[to[i]] = node.inputs[i];
    c.op.layers[c.outputs.size()] = std::get<Product>(node.op);
    c.outputs.push_back(node.outputs.front());
    c.members.push_back(index);
  }

  void take_norm(Candidate& c) const {
    const Value& x = values_[c.inputs[Fused::at.x].index];
    if (!x.producer || x.is_result || x.readers.size() != c.members.size() ||
        !can_join(*x.producer, c.members[0]))
      return;
    const ir::Node& node = nodes_[*x.producer].node;
    if (const auto* rms = std::get_if<ops::RmsNorm>(&node.op)) {
      c.op.norm = Norm::rms;
      c.op.eps = rms->eps;
    } else if (const auto* layer = std::get_if<ops::LayerNorm>(&node.op)) {
      c.op.norm = Norm::layer;
      c.op.eps = layer->eps;
      c.inputs[Fused::at.norm_bias] = node.inputs[ops::LayerNorm::at.bias];
    } else {
      return;
    }
    static_assert(ops::RmsNorm::at.x == ops::LayerNorm::at.x &&
                  ops::RmsNorm::at.weight == ops::LayerNorm::at.weight);
    c.inputs[Fused::at.x] = node.inputs[ops::RmsNorm::at.x];
    c.inputs[Fused::at.norm_weight] = node.inputs[ops::RmsNorm::at.weight];
    c.members.push_back(*x.producer);
  }

  /// The node's output becomes the first output.
  void end_with(Candidate& c, std::size_t index) const {
    c.outputs.front() = nodes_[index].node.outputs.front();
    c.members.push_back(index);
  }

  void take_activation(Candidate& c) const {
    const auto reader = only_reader(c.outputs.front(), c);
    if (reader) c.op.activation = ops::activation_of(nodes_[*reader].node.op);
    if (reader && c.op.activation != Activation::none) end_with(c, *reader);
  }

  void take_gate(Candidate& c) const {
    if (c.outputs.size() != 2) return;
    const auto reader = only_reader(c.outputs.front(), c);
    if (!reader || reader != only_reader(c.outputs.back(), c) ||
        !std::holds_alternative<ops::Mul>(nodes_[*reader].node.op))
      return;
    c.op.gated = true;
    c.outputs.pop_back();
    end_with(c, *reader);
  }

  void take_residual(Candidate& c) const {
    const auto reader = only_reader(c.outputs.front(), c);
    if (c.outputs.size() != 1 || !reader ||
        !std::holds_alternative<ops::Add>(nodes_[*reader].node.op))
      return;
    const std::vector<ValueId>& terms = nodes_[*reader].node.inputs;
    c.inputs[Fused::at.residual] =
        terms.front() == c.outputs.front() ? terms.back() : terms.front();
    end_with(c, *reader);
    c.place = *reader;  // Only there is the residual sure to be ready.
  }

  void fuse_from(std::size_t first) {
    Candidate c{.place = first};
    take_product(c, first);
    for (const std::size_t reader : values_[c.inputs[Fused::at.x].index].readers) {
      if (reader > first && c.outputs.size() < Fused::kMostLayers && is_product(reader, first))
        take_product(c, reader);
    }
    take_norm(c);
    take_activation(c);
    take_gate(c);
    take_residual(c);

    ir::Node node(c.op);
    node.inputs = c.inputs;
    node.outputs = c.outputs;
    if (c.members.size() == 1 ||
        !runs_itself(*nodes_[first].backend, node, graph_.input_types(node)))
      return;
    PlacedNode fused{std::move(node), nodes_[first].backend, nodes_[first].declined};
    std::ranges::sort(c.members);
    for (const std::size_t member : c.members) {
      fused.stands_for.emplace_back(nodes_[member].node.name());
      gone_[member] = member != c.place;
    }
    nodes_[c.place] = std::move(fused);
  }

  void take_ropes(std::size_t index) {
    constexpr auto kAt = ops::PagedAttention::at;
    PlacedNode& attention = nodes_[index];
    ir::Node node = attention.node;
    std::vector<std::size_t> ropes;
    for (const std::size_t input : {kAt.q, kAt.k}) {
      const Value& value = values_[node.inputs[input].index];
      if (!value.producer || value.is_result || value.readers.size() != 1 ||
          !can_join(*value.producer, index))
        return;
      const ir::Node& rope = nodes_[ropes.emplace_back(*value.producer)].node;
      if (!std::holds_alternative<ops::Rope>(rope.op)) return;
      const ValueId table = rope.inputs[ops::Rope::at.table];
      const ValueId earlier = std::exchange(node.inputs[kAt.rotation], table);
      if (earlier != (input == kAt.q ? ValueId{} : table)) return;
      node.inputs[input] = rope.inputs[ops::Rope::at.x];
    }
    const TensorType& q = graph_.type(node.inputs[kAt.q]);
    const auto size =
        ops::PagedAttention{}.extents(q.shape, graph_.type(node.inputs[kAt.key_cache]));
    if (q.dtype != DType::f32 ||
        2 * graph_.type(node.inputs[kAt.rotation]).shape[2] != size.head_size ||
        !runs_itself(*attention.backend, node, graph_.input_types(node)))
      return;
    for (const std::size_t rope : ropes) gone_[rope] = true;
    attention.stands_for = {"rope", "rope", "paged_attention"};
    attention.node = std::move(node);
  }

  const ir::Graph& graph_;
  std::vector<PlacedNode> nodes_;
  std::vector<bool> gone_;
  std::vector<Value> values_;
};

}  // namespace

std::vector<PlacedNode> fuse_nodes(const ir::Graph& graph, std::vector<PlacedNode> nodes) {
  return Fuser(graph, std::move(nodes)).run();
}

}  // namespace anybit
