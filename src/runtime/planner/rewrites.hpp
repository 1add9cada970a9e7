// Which backend runs each node, and the rewrites that depend on that.
//
//   lowering   A backend lacks a fused op but has some of its parts. The node becomes those, so a
//              new port gets work from its first op on.
//   fusion     A backend has an op that stands for several of its nodes. They become that one.
//
// Neither changes what the graph computes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "anybit/runtime/registry.hpp"

namespace anybit {

struct PlacedNode {
  ir::Node node;
  std::shared_ptr<const Backend> backend;
  /// Why the backends that were asked first declined.
  std::vector<std::string> declined;
  /// It reads only constants, and so runs once, while the plan is made.
  bool folded = false;
  /// The ops that it was rewritten from, if any.
  std::vector<std::string> stands_for;
};

/// Whether the backend has a kernel of its own for this valid node.
inline bool runs_itself(const Backend& backend, const ir::Node& node, InputTypes inputs) {
  return backend.supports(node, inputs) && !backend.delegates(node, inputs);
}

/// Takes the nodes out of the graph, and gives each a backend, lowering it if need be.
std::vector<PlacedNode> place_nodes(ir::Graph& graph, const Registry& registry);

/// Gives the nodes whose weights do not fit their devices to backends on the host, and returns the
/// bytes of those weights. `state_bytes` is as `Plan` takes it.
std::size_t fit_to_devices(const ir::Graph& graph, const Registry& registry,
                           std::span<PlacedNode> nodes, std::size_t state_bytes);

/// Gathers products with what surrounds them into `FusedLinear`, and `Rope` into attention, where
/// their backend has that.
std::vector<PlacedNode> fuse_nodes(const ir::Graph& graph, std::vector<PlacedNode> nodes);

}  // namespace anybit
