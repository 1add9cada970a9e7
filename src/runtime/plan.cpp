#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "anybit/runtime/executor.hpp"
#include "core/allocator.hpp"
#include "core/wired.hpp"
#include "runtime/constant_folder.hpp"

namespace anybit {
namespace {

/// Hands out offsets into one buffer: the lowest gap that is large enough.
class ArenaLayout {
 public:
  std::size_t reserve(std::size_t bytes) {
    bytes = round_up(std::max<std::size_t>(bytes, 1), kAlignment);
    std::size_t offset = 0;
    for (const auto& [start, end] : in_use_) {
      if (offset + bytes <= start) break;
      offset = end;
    }
    in_use_[offset] = offset + bytes;
    size_ = std::max(size_, offset + bytes);
    return offset;
  }
  void release(std::size_t offset) { in_use_.erase(offset); }
  std::size_t size() const { return size_; }

 private:
  std::map<std::size_t, std::size_t> in_use_;
  std::size_t size_ = 0;
};

}  // namespace

Plan::Plan(ir::Graph graph, const Registry& registry, const Progress& progress)
    : graph_(std::move(graph)), constants_(graph_.value_count()), offsets_(graph_.value_count()) {
  ConstantFolder folder(graph_, registry);
  std::vector<std::size_t> costs;
  for (const ir::Node& node : graph_.nodes()) {
    if (folder.folds(node)) continue;
    steps_.push_back({node, registry.select(node, graph_.input_types(node)), nullptr});
    costs.push_back(folder.source_bytes(node));
  }

  // While a weight is converted it exists twice. Taking the largest first keeps that moment below
  // the memory that the finished plan needs anyway.
  std::vector<std::size_t> order(steps_.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return costs[a] != costs[b] ? costs[a] > costs[b] : a < b;
  });
  const std::size_t total = std::accumulate(costs.begin(), costs.end(), std::size_t{0});
  std::size_t done = 0;
  for (const std::size_t index : order) {
    Step& step = steps_[index];
    const std::vector<Tensor> constants = folder.take_inputs(step.node);
    step.kernel = step.backend->prepare({step.node, graph_.input_types(step.node), constants});
    for (std::size_t i = 0; i < constants.size(); ++i) {
      if (!constants[i].defined() || step.kernel->absorbed(i)) continue;
      Tensor& kept = constants_[step.node.inputs[i].index];
      if (!kept.defined()) kept = as_weights(constants[i]);
    }
    if (progress && costs[index] != 0) progress(done += costs[index], total);
  }
  lay_out_memory();
}

void Plan::lay_out_memory() {
  std::vector<std::size_t> last_use(graph_.value_count());
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    for (const ir::ValueId value : steps_[i].node.outputs) last_use[value.index] = i;
    for (const ir::ValueId value : steps_[i].node.inputs) {
      if (value) last_use[value.index] = i;
    }
  }

  ArenaLayout layout;
  std::size_t scratch_bytes = 0;
  const std::vector<ir::ValueId>& results = graph_.outputs();
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const ir::Node& node = steps_[i].node;
    scratch_bytes = std::max(scratch_bytes, steps_[i].kernel->scratch_bytes());
    for (const ir::ValueId value : node.outputs) {
      if (std::find(results.begin(), results.end(), value) != results.end()) continue;
      offsets_[value.index] = layout.reserve(graph_.type(value).bytes());
    }
    for (const auto* edges : {&node.inputs, &node.outputs}) {
      for (const ir::ValueId value : *edges) {
        if (!value || last_use[value.index] != i) continue;
        if (const auto offset = offsets_[value.index]) layout.release(*offset);
      }
    }
  }
  scratch_offset_ = layout.size();
  arena_bytes_ = scratch_offset_ + scratch_bytes;
}

}  // namespace anybit
