#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "anybit/core/digest.hpp"
#include "anybit/core/tensor.hpp"
#include "anybit/ops/op.hpp"

#pragma GCC visibility push(default)
namespace anybit::ir {

/// Names a tensor within one graph. The default names none: an optional input left out.
struct ValueId {
  std::size_t index = SIZE_MAX;

  explicit operator bool() const { return index != SIZE_MAX; }
  bool operator==(const ValueId& other) const = default;
};

/// An op with its attributes and, within a graph, its edges.
struct Node {
  explicit Node(const ops::Op& operation) : op(operation) {}
  /// The op of this name, with its default attributes.
  explicit Node(std::string_view op_name) : op(ops::parse(op_name)) {}

  std::string_view name() const { return ops::name(op); }

  ops::Op op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  /// Leaves it out of `Plan::arithmetic`, for a node that every backend computes exactly. Not API.
  bool is_exact = false;
};

/// Nodes in the order in which they run. Each is validated as it is added.
class Graph {
 public:
  enum class Origin : std::uint8_t { input, constant, node };

  struct ValueInfo {
    Origin origin;
    TensorType type;
    Tensor constant;   ///< For a constant.
    std::string name;  ///< For an input.
    std::optional<Digest> fingerprint;
    std::function<Tensor()> make;  ///< For a constant that is not there yet.
  };

  /// A tensor that each run supplies. Its first dimension may then be anything up to `largest`'s.
  ValueId input(std::string name, const TensorType& largest);
  /// A tensor that never changes. Planning runs the nodes that read only constants, once.
  ValueId constant(Tensor tensor);
  /// The same for one that is made only when planning needs it, and may be freed right after. Not
  /// API.
  ValueId constant(const TensorType& type, std::function<Tensor()> make);

  /// Plans share what they make of equal constants. A constant with a fingerprint, which must stand
  /// for its contents, need not be hashed for that.
  void set_fingerprint(ValueId value, const Digest& fingerprint);

  /// Adds a node and gives its outputs. Throws InvalidArgument, leaving the graph as it was.
  std::vector<ValueId> add_node(const ops::Op& op, std::vector<ValueId> inputs);
  /// The same for an op with one output.
  ValueId add(const ops::Op& op, std::vector<ValueId> inputs);
  void output(ValueId value, std::string name = {});

  const TensorType& type(ValueId value) const { return info(value).type; }
  const ValueInfo& info(ValueId value) const;
  std::size_t value_count() const { return values_.size(); }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<ValueId>& inputs() const { return inputs_; }
  const std::vector<ValueId>& outputs() const { return outputs_; }
  const std::vector<std::string>& output_names() const { return output_names_; }
  std::vector<std::optional<TensorType>> input_types(const Node& node) const;

  /// Hands a constant's data over, so that it can be freed before the graph is.
  /// Not API.
  Tensor take_constant(ValueId value);
  std::function<Tensor()> take_maker(ValueId value);
  /// For changes that leave its outputs' types as they are. Not API.
  Node& node_at(std::size_t index) { return nodes_.at(index); }
  /// Hands the nodes over for rewriting. The values stay. Not API.
  std::vector<Node> take_nodes() { return std::exchange(nodes_, {}); }

 private:
  ValueId define(ValueInfo info);

  std::vector<ValueInfo> values_;
  std::vector<Node> nodes_;
  std::vector<ValueId> inputs_;
  std::vector<ValueId> outputs_;
  std::vector<std::string> output_names_;
};

}  // namespace anybit::ir
#pragma GCC visibility pop
