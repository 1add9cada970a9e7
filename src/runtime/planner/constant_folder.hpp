#pragma once

#include <cstddef>
#include <vector>

#include "runtime/planner/rewrites.hpp"

namespace anybit {

/// Computes the values of a graph that follow from its constants alone, each when it is first
/// asked for, and frees each after its last reader. This is what quantizes a model tensor by
/// tensor: at no time do all the weights exist in two forms.
class ConstantFolder {
 public:
  /// Takes the constants out of `graph`. The nodes must outlive the folder.
  ConstantFolder(ir::Graph& graph, const std::vector<PlacedNode>& nodes);

  bool is_constant(ir::ValueId value) const { return value && values_[value.index].constant; }
  /// The bytes of the graph's own constants that the node's constant inputs come from.
  std::size_t source_bytes(const ir::Node& node) const;

  /// For each input that is constant and comes only from constants with fingerprints, its own.
  std::vector<std::optional<Digest>> fingerprints(const ir::Node& node) const;
  /// The node's constant inputs; the others are undefined. Ask once for each node.
  std::vector<Tensor> take_inputs(const ir::Node& node);

 private:
  struct Entry {
    bool constant = false;
    const PlacedNode* producer = nullptr;
    std::size_t readers = 0;
    std::size_t source_bytes = 0;
    std::optional<Digest> fingerprint;
    std::function<Tensor()> make;
    Tensor data;
  };

  std::vector<Entry> values_;
};

}  // namespace anybit
