// Where a plan's values are, and when they move.
//
// A *slot* is one value in one device's memory. A value has a slot where it is made, and one more
// on each other device that reads it. So a value is copied only where the backend changes, and at
// most once to each device.
#pragma once

#include <cstddef>
#include <vector>

#include "anybit/core/function_ref.hpp"
#include "anybit/runtime/executor.hpp"

namespace anybit {

struct SlotMap {
  /// Stands for an input that is left out. Its tensor is always undefined.
  static constexpr std::size_t kNoSlot = 0;

  struct Slot {
    ir::ValueId value;
    std::size_t arena;
    /// Whether the executor provides its memory. Others hold constants or the caller's tensors.
    bool temporary = false;
    std::size_t offset = 0;
    Tensor constant;
    /// Keeps the constant in the weight store.
    std::shared_ptr<const Tensor> shared;
  };

  struct Copy {
    std::size_t from, to;
  };

  /// The slots of one step.
  struct StepSlots {
    std::size_t arena;
    std::vector<Copy> before;
    std::vector<std::size_t> inputs;
    /// For `check_values`: the same, but those whose elements it reads are on the host.
    std::vector<std::size_t> checked;
    std::vector<std::size_t> outputs;
    std::vector<Copy> after;
    /// Whether it is in one `Series` with the step before it.
    bool continues = false;
  };

  struct Arena {
    Device* device;
    std::size_t bytes = 0;
    std::size_t scratch_bytes = 0;
  };

  SlotMap(const ir::Graph& graph, const std::vector<Plan::Step>& plan_steps,
          FunctionRef<bool(ir::ValueId)> is_constant);
  /// Gives the temporary slots their offsets and finds the series, once the steps have kernels.
  void lay_out_memory(const ir::Graph& graph, const std::vector<Plan::Step>& plan_steps);

  Device* device_of(std::size_t slot) const { return arenas[slots[slot].arena].device; }

  std::vector<Slot> slots{Slot{}};
  /// The host's comes first.
  std::vector<Arena> arenas{Arena{nullptr}};
  std::vector<StepSlots> steps;
  std::vector<std::size_t> graph_inputs;
  std::vector<std::size_t> graph_outputs;
  /// For an output that is copied to the host only at the end, where it is made; else `kNoSlot`.
  std::vector<std::size_t> output_sources;
};

}  // namespace anybit
