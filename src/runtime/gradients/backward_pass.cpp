#include "runtime/gradients/backward_pass.hpp"

#include <algorithm>
#include <utility>

namespace anybit {

BackwardPass::BackwardPass(ir::Graph& graph, std::span<const ir::ValueId> parameters)
    : graph_(graph), values_(graph.value_count()) {
  for (const ir::ValueId parameter : parameters) values_[parameter.index].needs_gradient = true;
}

BackwardPass::Value& BackwardPass::at(ir::ValueId value) {
  values_.resize(graph_.value_count());
  for (; known_nodes_ < graph_.nodes().size(); ++known_nodes_) {
    const ir::Node& node = graph_.nodes()[known_nodes_];
    const bool depends = std::ranges::any_of(node.inputs, [&](ir::ValueId input) {
      return input && values_[input.index].needs_gradient;
    });
    for (const ir::ValueId output : node.outputs) {
      values_[output.index].needs_gradient = depends && is_floating(graph_.type(output).dtype);
      values_[output.index].producer = known_nodes_;
    }
  }
  return values_[value.index];
}

bool BackwardPass::needs_gradient(ir::ValueId value) { return value && at(value).needs_gradient; }

std::optional<ir::Node> BackwardPass::producer(ir::ValueId value) {
  if (!needs_gradient(value) || at(value).producer == SIZE_MAX) return std::nullopt;
  return graph_.nodes()[at(value).producer];
}

// In the usual layers, the rules read about half of all values.
std::size_t BackwardPass::bytes_of_activations() {
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < graph_.value_count(); ++i)
    bytes += needs_gradient({i}) ? graph_.type({i}).bytes() / 2 : 0;
  return bytes;
}

void BackwardPass::recompute_by_layer(std::span<const std::size_t> layers, std::size_t budget) {
  if (layers.size() < 2) return;
  // A value is alive before the nodes after its producer, up to its last reader.
  std::map<std::size_t, std::size_t> last_readers;
  for (std::size_t i = 0; i < graph_.nodes().size(); ++i) {
    for (const ir::ValueId input : graph_.nodes()[i].inputs) {
      if (needs_gradient(input) && at(input).producer != SIZE_MAX) last_readers[input.index] = i;
    }
  }
  std::vector<std::size_t> alive(graph_.nodes().size());
  for (const auto& [value, last] : last_readers) {
    for (std::size_t i = values_[value].producer + 1; i <= last; ++i)
      alive[i] += graph_.type({value}).bytes();
  }
  // A layer is cut from the one before where the least is alive.
  for (std::size_t i = 1; i < layers.size(); ++i) {
    std::size_t& cut = cuts_.emplace_back(layers[i]);
    for (std::size_t node = layers[i]; node > (layers[i - 1] + layers[i]) / 2; --node)
      cut = alive[node] < alive[cut] ? node : cut;
  }

  // The first layer's products come before any parameter, but are as large as another layer's.
  for (std::size_t i = 0; i < cuts_.front(); ++i) {
    const ir::Node& node = graph_.nodes()[i];
    if (std::holds_alternative<ops::QuantizedMatmul>(node.op) ||
        std::holds_alternative<ops::RmsNorm>(node.op))
      at(node.outputs.front()).is_kept = false;
  }
  const auto mark = [&](std::size_t every) {
    std::size_t bytes = 0;
    for (const auto& [index, last] : last_readers) {
      Value& value = values_[index];
      value.is_kept = value.producer >= cuts_.back();  // The last layer's turn comes at once.
      for (std::size_t i = 0; i < cuts_.size(); ++i) {
        if (value.producer >= cuts_[i] || last < cuts_[i]) continue;
        value.is_boundary = true;
        value.is_kept |= (cuts_.size() - 1 - i) % every == 0;
      }
      bytes += value.is_kept && value.is_boundary ? graph_.type({index}).bytes() : 0;
    }
    return bytes;
  };
  // Past the root of their number, the boundaries between two that are kept would take more.
  std::size_t every = 1;
  while (mark(every) > budget && every * every < cuts_.size()) ++every;
}

ir::ValueId BackwardPass::recall(ir::ValueId value) {
  if (!value || at(value).is_kept) return value;
  if (!recalled_.contains(value.index)) {
    ir::Node node = graph_.nodes()[at(value).producer];
    for (ir::ValueId& input : node.inputs) input = recall(input);
    const std::vector<ir::ValueId> again = graph_.add_node(node.op, node.inputs);
    for (std::size_t i = 0; i < again.size(); ++i) recalled_[node.outputs[i].index] = again[i];
  }
  return recalled_[value.index];
}

void BackwardPass::give(ir::ValueId value, ir::ValueId grad) {
  if (!needs_gradient(value)) return;
  if (const ir::ValueId so_far = take(value)) grad = graph_.add(ops::Add{}, {so_far, grad});
  at(value).grad = grad;
}

ir::ValueId BackwardPass::take(ir::ValueId value) { return std::exchange(at(value).grad, {}); }

void BackwardPass::go_back(std::size_t first_node, std::size_t end) {
  for (std::size_t i = end; i-- > first_node;) {
    const ir::Node node = graph_.nodes()[i];
    if (const ir::ValueId grad = take(node.outputs.back())) apply_gradient_rule(*this, node, grad);
    // What was computed on the way to this layer must not stay until its own layer's turn.
    if (std::ranges::binary_search(cuts_, i))
      std::erase_if(recalled_,
                    [&](const auto& known) { return !values_[known.first].is_boundary; });
  }
}

ir::ValueId BackwardPass::filled(std::int64_t size, float value) {
  ir::ValueId& known = filled_[{size, value}];
  if (!known)
    known = graph_.constant(Tensor::from(std::vector(static_cast<std::size_t>(size), value)));
  return known;
}

}  // namespace anybit
