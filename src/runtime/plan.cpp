#include <algorithm>
#include <numeric>
#include <utility>

#include "anybit/runtime/executor.hpp"
#include "core/wired.hpp"
#include "runtime/constant_folder.hpp"
#include "runtime/routes.hpp"

namespace anybit {

Plan::Plan(ir::Graph graph, const Registry& registry, const Progress& progress)
    : graph_(std::move(graph)) {
  ConstantFolder folder(graph_, registry);
  std::vector<std::size_t> costs;
  for (const ir::Node& node : graph_.nodes()) {
    place(node, registry, folder.folds(node));
    if (!folder.folds(node)) costs.push_back(folder.source_bytes(node));
  }
  routes_ = std::make_unique<Routes>(graph_, steps_,
                                     [&](ir::ValueId value) { return folder.is_constant(value); });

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
    prepare(index, folder.take_inputs(steps_[index].node));
    if (progress && costs[index] != 0) progress(done += costs[index], total);
  }
  routes_->lay_out_memory(graph_, steps_);
}

Plan::Plan(Plan&&) noexcept = default;
Plan::~Plan() = default;

void Plan::place(const ir::Node& node, const Registry& registry, bool folded) {
  std::vector<std::string> declined;
  const std::shared_ptr<Backend>& backend =
      registry.select(node, graph_.input_types(node), &declined);
  if (!folded) steps_.push_back({node, backend, nullptr});
  const std::string name = backend->name();
  for (Placement& known : placements_) {
    if (known.op == node.name() && known.backend == name && known.folded == folded &&
        known.declined == declined) {
      ++known.nodes;
      return;
    }
  }
  placements_.push_back({std::string(node.name()), name, folded, std::move(declined), 1});
}

void Plan::prepare(std::size_t index, const std::vector<Tensor>& constants) {
  Step& step = steps_[index];
  const Routes::Route& route = routes_->steps[index];
  std::vector<Tensor> placed(constants.size());
  for (std::size_t i = 0; i < constants.size(); ++i) {
    if (!constants[i].defined()) continue;
    const Tensor& kept = routes_->slots[route.inputs[i]].constant;
    placed[i] = kept.defined() ? kept : constants[i].to(step.backend->device());
  }
  step.kernel = step.backend->prepare({step.node, graph_.input_types(step.node), placed});

  const auto keep = [&](std::size_t slot, const Tensor& data) {
    Tensor& kept = routes_->slots[slot].constant;
    if (!kept.defined()) kept = data.defined() && !data.device() ? as_weights(data) : data;
  };
  for (std::size_t i = 0; i < constants.size(); ++i) {
    if (!constants[i].defined()) continue;
    keep(route.inputs[i],
         step.kernel->absorbed(i) ? Tensor::without_data(placed[i].type()) : placed[i]);
    if (ops::inspects(step.node.op, i)) keep(route.checked[i], constants[i].to(nullptr));
  }
}

std::size_t Plan::arena_bytes() const {
  std::size_t bytes = 0;
  for (const Routes::Arena& arena : routes_->arenas) bytes += arena.bytes + arena.scratch_bytes;
  return bytes;
}

Device* Plan::input_device(std::size_t index) const {
  return routes_->device_of(routes_->graph_inputs.at(index));
}

}  // namespace anybit
