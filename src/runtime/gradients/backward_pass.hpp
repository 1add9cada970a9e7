// Reverse-mode differentiation. It appends nodes to a graph, so the gradients are planned and run
// like anything else. rules.cpp has a rule for each op.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "anybit/runtime/graph.hpp"

namespace anybit {

class BackwardPass {
 public:
  /// The `parameters` are inputs of the graph. Only what depends on them gets a gradient.
  BackwardPass(ir::Graph& graph, std::span<const ir::ValueId> parameters);

  /// About what the graph's nodes so far would have to keep for their gradients.
  std::size_t bytes_of_activations();
  /// Those nodes keep only what crosses from one layer to the next, or to every few layers if that
  /// is more than `budget`. The rest is computed again, which changes no bit. Layer i has a node
  /// number `layers[i]`, and none of the layers before it has a later one.
  void recompute_by_layer(std::span<const std::size_t> layers, std::size_t budget);

  /// Takes the gradients of the outputs of these nodes back to their inputs. Throws Unsupported.
  void go_back(std::size_t first_node, std::size_t end);

  /// Adds a term to a value's gradient.
  void give(ir::ValueId value, ir::ValueId grad);
  /// The sum of those terms, which then begins anew. It is none if there were none.
  ir::ValueId take(ir::ValueId value);
  bool needs_gradient(ir::ValueId value);
  /// The value itself if it has been kept, and else one that computes it again.
  ir::ValueId recall(ir::ValueId value);
  /// The node that gives a value which needs a gradient. A parameter has none.
  std::optional<ir::Node> producer(ir::ValueId value);

  ir::Graph& graph() { return graph_; }
  /// f32[size]
  ir::ValueId filled(std::int64_t size, float value);

 private:
  struct Value {
    bool needs_gradient = false;
    bool is_kept = true;
    /// It crosses from one layer to the next.
    bool is_boundary = false;
    std::size_t producer = SIZE_MAX;
    ir::ValueId grad;
  };

  /// Catches up with the graph.
  Value& at(ir::ValueId value);

  ir::Graph& graph_;
  std::vector<Value> values_;
  std::size_t known_nodes_ = 0;
  /// The numbers of the nodes that begin a layer, if layers are computed again.
  std::vector<std::size_t> cuts_;
  std::map<std::size_t, ir::ValueId> recalled_;
  std::map<std::pair<std::int64_t, float>, ir::ValueId> filled_;
};

/// Gives the node's inputs their gradients. `grad` is that of its last output; any before that hold
/// integers.
void apply_gradient_rule(BackwardPass& pass, const ir::Node& node, ir::ValueId grad);

}  // namespace anybit
