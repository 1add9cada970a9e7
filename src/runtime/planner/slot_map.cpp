#include "runtime/planner/slot_map.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/allocator.hpp"

namespace anybit {
namespace {

constexpr std::size_t kHost = 0;

/// A temporary slot's place in its arena, from the step `first` to the step `last`.
struct Stay {
  SlotMap::Slot* slot;
  std::size_t bytes, first, last;
};

/// Each gets the lowest offset that is free all that time. The large ones choose first, since small
/// ones would leave them no gaps that fit.
void give_offsets(std::vector<Stay> stays, std::vector<SlotMap::Arena>& arenas) {
  std::ranges::sort(stays, {}, [](const Stay& one) { return std::pair(~one.bytes, one.slot); });
  std::vector<Stay> by_offset;
  for (const Stay& stay : stays) {
    SlotMap::Slot& slot = *stay.slot;
    for (const Stay& other : by_offset) {
      if (slot.offset + stay.bytes <= other.slot->offset) break;
      if (other.first <= stay.last && stay.first <= other.last && other.slot->arena == slot.arena)
        slot.offset = std::max(slot.offset, other.slot->offset + other.bytes);
    }
    const auto offset_of = [](const Stay& one) { return one.slot->offset; };
    by_offset.insert(std::ranges::upper_bound(by_offset, slot.offset, {}, offset_of), stay);
    arenas[slot.arena].bytes = std::max(arenas[slot.arena].bytes, slot.offset + stay.bytes);
  }
}

/// Walks the steps in order, and knows which slots hold each value at that point.
class Tracker {
 public:
  Tracker(SlotMap& map, const ir::Graph& graph, FunctionRef<bool(ir::ValueId)> is_constant)
      : map_(map), is_constant_(is_constant), current_(graph.value_count()) {}

  std::size_t arena_of(Device* device) {
    std::vector<SlotMap::Arena>& arenas = map_.arenas;
    for (std::size_t i = 0; i < arenas.size(); ++i) {
      if (arenas[i].device == device) return i;
    }
    arenas.push_back({device});
    return arenas.size() - 1;
  }

  std::size_t add_slot(ir::ValueId value, std::size_t arena, bool temporary) {
    map_.slots.push_back({value, arena, temporary});
    return current_[value.index].emplace_back(map_.slots.size() - 1);
  }

  /// The value's slot in `arena`. If it has none yet, a copy is added to `copies`.
  std::size_t fetch(ir::ValueId value, std::size_t arena, std::vector<SlotMap::Copy>& copies) {
    if (!value) return SlotMap::kNoSlot;
    if (const auto slot = find(value, arena)) return *slot;
    if (is_constant_(value)) return add_slot(value, arena, false);
    // From one device to another by way of the host.
    const std::size_t from =
        arena == kHost ? current_[value.index].front() : fetch(value, kHost, copies);
    return copies.emplace_back(SlotMap::Copy{from, add_slot(value, arena, true)}).to;
  }

  /// After `slot` was changed in place: the original follows, and other copies are out of date.
  void changed(std::size_t slot, std::vector<SlotMap::Copy>& copies) {
    std::vector<std::size_t>& slots = current_[map_.slots[slot].value.index];
    slots.resize(1);
    if (slots.front() != slot) copies.push_back({slot, slots.front()});
  }

 private:
  std::optional<std::size_t> find(ir::ValueId value, std::size_t arena) const {
    for (const std::size_t slot : current_[value.index]) {
      if (map_.slots[slot].arena == arena) return slot;
    }
    return std::nullopt;
  }

  SlotMap& map_;
  FunctionRef<bool(ir::ValueId)> is_constant_;
  /// By value, the slots that hold it, the original first.
  std::vector<std::vector<std::size_t>> current_;
};

/// By value, the device of the first step that changes it in place.
std::map<std::size_t, Device*> homes_of_state(const std::vector<Plan::Step>& steps) {
  std::map<std::size_t, Device*> homes;
  for (const Plan::Step& step : steps) {
    for (std::size_t i = 0; i < step.node.inputs.size(); ++i) {
      if (step.node.inputs[i] && ops::updates(step.node.op, i))
        homes.try_emplace(step.node.inputs[i].index, step.backend->device());
    }
  }
  return homes;
}

template <class Visitor>
void for_each_slot(const SlotMap::StepSlots& used, const Visitor& visitor) {
  for (const auto* copies : {&used.before, &used.after}) {
    for (const SlotMap::Copy& copy : *copies) {
      visitor(copy.from);
      visitor(copy.to);
    }
  }
  for (const auto* slots : {&used.inputs, &used.checked, &used.outputs}) {
    for (const std::size_t slot : *slots) visitor(slot);
  }
}

}  // namespace

SlotMap::SlotMap(const ir::Graph& graph, const std::vector<Plan::Step>& plan_steps,
                 FunctionRef<bool(ir::ValueId)> is_constant) {
  Tracker tracker(*this, graph, is_constant);
  const std::map<std::size_t, Device*> homes = homes_of_state(plan_steps);
  for (const ir::ValueId input : graph.inputs()) {
    const auto home = homes.find(input.index);
    const std::size_t arena = home != homes.end() ? tracker.arena_of(home->second) : kHost;
    graph_inputs.push_back(tracker.add_slot(input, arena, false));
  }
  // The inputs that stay as they are go to their devices first, where they interrupt no series.
  std::vector<Copy> uploads;
  for (const Plan::Step& step : plan_steps) {
    for (const ir::ValueId input : step.node.inputs) {
      if (input && graph.info(input).origin == ir::Graph::Origin::input &&
          !homes.contains(input.index))
        tracker.fetch(input, tracker.arena_of(step.backend->device()), uploads);
    }
  }

  for (const Plan::Step& step : plan_steps) {
    const ir::Node& node = step.node;
    StepSlots used{tracker.arena_of(step.backend->device()), std::exchange(uploads, {})};
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      used.inputs.push_back(tracker.fetch(node.inputs[i], used.arena, used.before));
      used.checked.push_back(tracker.fetch(
          node.inputs[i], ops::inspects(node.op, i) ? kHost : used.arena, used.before));
    }
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] && ops::updates(node.op, i)) tracker.changed(used.inputs[i], used.after);
    }
    for (const ir::ValueId output : node.outputs)
      used.outputs.push_back(tracker.add_slot(output, used.arena, true));
    steps.push_back(std::move(used));
  }
  // The outputs come back last, for the same reason.
  for (const ir::ValueId output : graph.outputs()) {
    std::vector<Copy>& downloads = steps.back().after;
    const std::size_t before = downloads.size();
    slots[graph_outputs.emplace_back(tracker.fetch(output, kHost, downloads))].temporary = false;
    output_sources.push_back(downloads.size() > before ? downloads.back().from : kNoSlot);
  }
}

void SlotMap::lay_out_memory(const ir::Graph& graph, const std::vector<Plan::Step>& plan_steps) {
  std::vector<std::size_t> last_use(slots.size());
  for (std::size_t i = 0; i < steps.size(); ++i)
    for_each_slot(steps[i], [&](std::size_t slot) { last_use[slot] = i; });

  std::vector<Stay> stays;
  std::vector<bool> placed(slots.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    std::size_t& scratch = arenas[steps[i].arena].scratch_bytes;
    scratch = std::max(scratch, plan_steps[i].kernel->scratch_bytes());
    for_each_slot(steps[i], [&](std::size_t index) {
      Slot& slot = slots[index];
      if (!slot.temporary || placed[index]) return;
      const std::size_t bytes = std::max<std::size_t>(graph.type(slot.value).bytes(), 1);
      stays.push_back({&slot, round_up(bytes, kAlignment), i, last_use[index]});
      placed[index] = true;
    });
  }
  give_offsets(std::move(stays), arenas);

  for (std::size_t i = 1; i < steps.size(); ++i) {
    const Plan::Step& previous = plan_steps[i - 1];
    steps[i].continues = steps[i - 1].after.empty() && steps[i].before.empty() &&
                         previous.backend == plan_steps[i].backend &&
                         previous.kernel->joins_series() && plan_steps[i].kernel->joins_series();
  }
}

}  // namespace anybit
