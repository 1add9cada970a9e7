#pragma once

#include <array>
#include <span>
#include <vector>

#include "anybit/ops/op.hpp"
#include "anybit/plugin.h"

namespace anybit::plugin {

/// The attributes as a plug-in sees them. They point into `op`.
std::vector<anybit_plugin_attribute> attributes_of(const ops::Op& op);

/// A node in the form of plugin.h. Making one allocates nothing.
class NodeView {
 public:
  /// Before a run: only the types, and the data of the constants.
  NodeView(const ops::Op& op, std::span<const anybit_plugin_attribute> attributes,
           InputTypes inputs, std::span<const Tensor> constants = {});
  NodeView(const NodeView&) = delete;
  NodeView& operator=(const NodeView&) = delete;

  /// For a run. An input without data keeps the type that it was prepared with.
  void bind(std::span<const Tensor> inputs, std::span<const Tensor> outputs, const Tensor& scratch);

  void bind_packed(const Tensor& packed);

  const anybit_plugin_node* get() const { return &node_; }

 private:
  std::array<anybit_plugin_tensor, ops::FusedLinear::inputs.size()> inputs_{};  // No op has more.
  std::array<anybit_plugin_tensor, 5> outputs_{};
  anybit_plugin_node node_{};
};

}  // namespace anybit::plugin
