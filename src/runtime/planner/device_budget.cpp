#include "runtime/planner/device_budget.hpp"

#include "core/allocator.hpp"

namespace anybit {

const char* DeviceBudget::objection(const Device& device, const ir::Graph& graph,
                                    const ir::Node& node, const std::vector<bool>& constant) {
  const std::size_t room = room_on(&device);
  Account& account = accounts_.try_emplace(&device, Account{room / 8 * 7, room / 8}).first->second;
  std::vector<std::size_t> values;
  std::size_t weights = 0;
  bool too_large = false;
  const auto add_weight = [&](ir::ValueId value) {
    weights += graph.type(value).bytes();
    too_large |= graph.type(value).bytes() > device.largest_buffer();
    values.push_back(value.index);
  };
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    const ir::ValueId input = node.inputs[i];
    const bool is_state = input && ops::updates(node.op, i);
    // Layers may share a state, and it is too large to go back and forth.
    if (is_state && account.held.contains(input.index)) return nullptr;
    if (is_state) values.push_back(input.index);
    if (input && constant[input.index] && !account.held.contains(input.index)) add_weight(input);
  }

  constexpr const char* kTooLarge = "a tensor is larger than its largest buffer";
  constexpr const char* kFull = "its memory is full";
  if (constant[node.outputs.front().index]) {  // It runs once, and leaves nothing there.
    for (const ir::ValueId output : node.outputs) add_weight(output);
    return too_large ? kTooLarge : weights > account.for_work ? kFull : nullptr;
  }
  account.full |= !too_large && weights > account.for_weights;
  if (too_large || account.full) {
    refused_ += weights;
    return too_large ? kTooLarge : kFull;
  }
  account.for_weights -= weights;
  account.held.insert(values.begin(), values.end());
  return nullptr;
}

}  // namespace anybit
