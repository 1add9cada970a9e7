#include <algorithm>
#include <numeric>
#include <utility>

#include "anybit/runtime/executor.hpp"
#include "core/text.hpp"
#include "core/wired.hpp"
#include "runtime/planner/constant_folder.hpp"
#include "runtime/planner/slot_map.hpp"
#include "runtime/weight_store.hpp"

namespace anybit {
namespace {

/// The weight store's copy of a constant on a device, or on the host. If the constant is there
/// already, the store takes that very memory, so it must not be a caller's.
std::shared_ptr<const Tensor> share_on(Device* device, const Tensor& constant,
                                       const std::optional<Digest>& fingerprint) {
  const Digest key = fingerprint_of(constant, fingerprint).then(Digest::of(concat(device)));
  return share_weights(
      key, [&] { return device != nullptr ? constant.to(device) : as_weights(constant); });
}

}  // namespace

Plan::Plan(ir::Graph graph, const Registry& registry, const Progress& progress, Overflow overflow,
           std::size_t state_bytes)
    : graph_(std::move(graph)) {
  std::vector<PlacedNode> nodes = place_nodes(graph_, registry);
  if (overflow == Overflow::to_host)
    overflow_bytes_ = fit_to_devices(graph_, registry, nodes, state_bytes);
  for (const PlacedNode& placed : nodes) {
    if (!placed.folded && !placed.node.is_exact)
      arithmetic_ += concat("\n", placed.backend->arithmetic());
  }
  nodes = fuse_nodes(graph_, std::move(nodes));

  ConstantFolder folder(graph_, nodes);
  for (const PlacedNode& placed : nodes) {
    count(placed);
    if (!placed.folded) steps_.push_back({placed.node, placed.backend, nullptr});
  }
  std::vector<std::size_t> costs;
  costs.reserve(steps_.size());
  for (const Step& step : steps_) costs.push_back(folder.source_bytes(step.node));
  map_ = std::make_unique<SlotMap>(graph_, steps_,
                                   [&](ir::ValueId value) { return folder.is_constant(value); });

  // While a weight is converted it exists twice. Taking the largest first keeps that moment below
  // the memory that the finished plan needs anyway.
  std::vector<std::size_t> order(steps_.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return costs[a] != costs[b] ? costs[a] > costs[b] : a < b;
  });
  // Steps that share their largest constant follow each other, so that it is freed as soon.
  std::vector<std::size_t> turns(steps_.size());
  std::vector<std::size_t> first_turn(graph_.value_count(), SIZE_MAX);
  for (std::size_t turn = 0; const std::size_t index : order) {
    const std::vector<ir::ValueId>& inputs = steps_[index].node.inputs;
    const ir::ValueId largest = std::ranges::max(inputs, {}, [&](ir::ValueId input) {
      return folder.is_constant(input) ? graph_.type(input).bytes() : 0;
    });
    turns[index] =
        std::min(turn++, folder.is_constant(largest) ? first_turn[largest.index] : SIZE_MAX);
    for (const ir::ValueId input : inputs) {
      if (input) first_turn[input.index] = std::min(first_turn[input.index], turns[index]);
    }
  }
  std::ranges::sort(order, {}, [&](std::size_t index) { return std::pair(turns[index], index); });
  const std::size_t total = std::accumulate(costs.begin(), costs.end(), std::size_t{0});
  std::size_t done = 0;
  for (const std::size_t index : order) {
    const ir::Node& node = steps_[index].node;
    prepare(index, folder.take_inputs(node), folder.fingerprints(node));
    if (progress && costs[index] != 0) progress(done += costs[index], total);
  }
  map_->lay_out_memory(graph_, steps_);
}

Plan::Plan(Plan&&) noexcept = default;
Plan::~Plan() = default;

void Plan::count(const PlacedNode& placed) {
  const Placement next{std::string(placed.node.name()),
                       placed.backend->name(),
                       placed.folded,
                       placed.declined,
                       0,
                       placed.stands_for};
  const auto key = [](const Placement& p) {
    return std::tie(p.op, p.backend, p.folded, p.declined, p.stands_for);
  };
  const auto known = std::ranges::find(placements_, key(next), key);
  ++(known != placements_.end() ? *known : placements_.emplace_back(next)).nodes;
}

void Plan::prepare(std::size_t index, const std::vector<Tensor>& constants,
                   std::span<const std::optional<Digest>> fingerprints) {
  Step& step = steps_[index];
  Device* const device = step.backend->device();
  const SlotMap::StepSlots& used = map_->steps[index];
  std::vector<std::shared_ptr<const Tensor>> uploaded(constants.size());
  std::vector<Tensor> placed(constants.size());
  for (std::size_t i = 0; i < constants.size(); ++i) {
    if (!constants[i].defined()) continue;
    const Tensor& kept = map_->slots[used.inputs[i]].constant;
    if (!kept.defined() && device != nullptr && constants[i].device() != device)
      uploaded[i] = share_on(device, constants[i], fingerprints[i]);
    placed[i] = kept.defined() ? kept : uploaded[i] ? *uploaded[i] : constants[i].to(device);
  }
  const auto types = graph_.input_types(step.node);
  step.kernel = step.backend->prepare({step.node, types, placed, fingerprints});

  for (std::size_t i = 0; i < constants.size(); ++i) {
    if (!constants[i].defined()) continue;
    if (SlotMap::Slot& slot = map_->slots[used.inputs[i]]; !slot.constant.defined()) {
      if (step.kernel->absorbed(i)) {
        slot.constant = Tensor::without_data(placed[i].type());
      } else if (device != nullptr) {
        slot.shared = uploaded[i];
        slot.constant = placed[i];
      } else if (fingerprints[i] &&
                 graph_.info(step.node.inputs[i]).origin == ir::Graph::Origin::node) {
        slot.shared = share_on(nullptr, placed[i], fingerprints[i]);
        slot.constant = *slot.shared;
      } else {
        slot.constant = as_weights(placed[i]);
      }
    }
    Tensor& checked = map_->slots[used.checked[i]].constant;
    if (ops::inspects(step.node.op, i) && !checked.defined()) checked = constants[i].to(nullptr);
  }
}

std::size_t Plan::arena_bytes() const {
  std::size_t bytes = 0;
  for (const SlotMap::Arena& arena : map_->arenas) bytes += arena.bytes + arena.scratch_bytes;
  return bytes;
}

Device* Plan::input_device(std::size_t index) const {
  return map_->device_of(map_->graph_inputs.at(index));
}

Device* Plan::output_device(std::size_t index) const {
  return map_->device_of(map_->output_sources.at(index));
}

bool Plan::is_replayed() const {
  return !steps_.empty() && steps_.front().backend->capabilities().replays &&
         std::ranges::all_of(std::span(map_->steps).subspan(1), &SlotMap::StepSlots::continues);
}

}  // namespace anybit
