#include "anybit/runtime/executor.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/text.hpp"
#include "runtime/planner/slot_map.hpp"
#include "runtime/run_once.hpp"

namespace anybit {
namespace {

std::atomic<std::uint64_t> executors_made{0};

void check_device(std::string_view name, const Tensor& tensor, const Device* device) {
  if (tensor.device() != device) {
    throw InvalidArgument(concat("graph: ", name, " is on ", tensor.owner(), ", but must be on ",
                                 device != nullptr ? device->tag() : kHostOwner));
  }
}

bool fits(const TensorType& type, const TensorType& largest) {
  const Shape& a = type.shape;
  const Shape& b = largest.shape;
  return type.dtype == largest.dtype && a.rank() == b.rank() &&
         (a.rank() == 0 || (a[0] <= b[0] && std::equal(a.begin() + 1, a.end(), b.begin() + 1)));
}

void check_count(const char* what, std::size_t got, std::size_t needed) {
  if (got != needed) {
    throw InvalidArgument(concat("graph: got ", got, " ", what, ", but has ", needed));
  }
}

}  // namespace

Executor::Executor(std::shared_ptr<const Plan> plan)
    : plan_(std::move(plan)), serial_(executors_made++) {
  for (const SlotMap::Arena& arena : plan_->map_->arenas) {
    arenas_.push_back(make_scratch(arena.bytes, arena.device));
    scratch_.push_back(make_scratch(arena.scratch_bytes, arena.device));
  }
  for (std::size_t i = 0; i < plan_->graph_.value_count(); ++i)
    types_.push_back(plan_->graph_.type({i}));
  for (const SlotMap::Slot& slot : plan_->map_->slots) views_.push_back(slot.constant.unowned());
  std::size_t most_edges = 0;
  for (const Plan::Step& step : plan_->steps_) {
    most_edges = std::max(most_edges, step.node.inputs.size() + step.node.outputs.size());
  }
  step_types_.resize(most_edges);
  step_tensors_.resize(most_edges);
}

void Executor::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  bind_inputs(inputs);
  const std::vector<ir::ValueId>& ids = plan_->graph_.outputs();
  check_count("outputs", outputs.size(), ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (outputs[i].defined() || plan_->output_device(i) == nullptr) {
      check_output("graph", outputs[i], types_[ids[i].index], inputs);
      check_device("out", outputs[i], nullptr);
    }
    views_[plan_->map_->graph_outputs[i]] = outputs[i].unowned();
  }
  run_steps();
}

std::vector<Tensor> Executor::run(std::span<const Tensor> inputs) {
  bind_inputs(inputs);
  std::vector<Tensor> outputs;
  for (const std::size_t slot : plan_->map_->graph_outputs) {
    const TensorType& type = types_[plan_->map_->slots[slot].value.index];
    views_[slot] = outputs.emplace_back(Tensor::empty(type)).unowned();
  }
  run_steps();
  return outputs;
}

const Tensor& Executor::device_output(std::size_t index) const {
  return views_[plan_->map_->output_sources.at(index)];
}

void Executor::bind_inputs(std::span<const Tensor> inputs) {
  const ir::Graph& graph = plan_->graph_;
  check_count("inputs", inputs.size(), graph.inputs().size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ir::ValueId id = graph.inputs()[i];
    const ir::Graph::ValueInfo& info = graph.info(id);
    if (!inputs[i].defined() || !fits(inputs[i].type(), info.type)) {
      throw InvalidArgument(concat("graph: ", info.name, " is ",
                                   inputs[i].defined() ? concat(inputs[i].type()) : "missing",
                                   ", but must be ", info.type, " or have fewer rows"));
    }
    check_device(info.name, inputs[i], plan_->input_device(i));
    types_current_ = types_current_ && types_[id.index] == inputs[i].type();
    types_[id.index] = inputs[i].type();
    views_[plan_->map_->graph_inputs[i]] = inputs[i].unowned();
  }
  if (!types_current_) infer_types();
}

/// Validates every step for the shapes of this run, and fits the arena's views to them.
void Executor::infer_types() {
  for (const Plan::Step& step : plan_->steps_) {
    const ir::Node& node = step.node;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      step_types_[i] = node.inputs[i] ? std::optional(types_[node.inputs[i].index]) : std::nullopt;
    }
    const OutputTypes outputs = ops::infer(node.op, {step_types_.data(), node.inputs.size()});
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const ir::ValueId id = node.outputs[i];
      if (!fits(outputs[i], plan_->graph_.type(id))) {
        throw InvalidArgument(concat(node.name(), ": planned for ", plan_->graph_.type(id),
                                     ", which cannot become ", outputs[i]));
      }
      types_[id.index] = outputs[i];
    }
  }
  for (std::size_t i = 0; i < views_.size(); ++i) {
    const SlotMap::Slot& slot = plan_->map_->slots[i];
    if (slot.temporary)
      views_[i] = arenas_[slot.arena].part(slot.offset, types_[slot.value.index]).unowned();
  }
  types_current_ = true;
}

std::span<const Tensor> Executor::gather(const std::vector<std::size_t>& slots, std::size_t first) {
  for (std::size_t i = 0; i < slots.size(); ++i) step_tensors_[first + i] = views_[slots[i]];
  return std::span<const Tensor>(step_tensors_).subspan(first, slots.size());
}

KernelArgs Executor::args_of(std::size_t step) {
  const SlotMap::StepSlots& used = plan_->map_->steps[step];
  return kernel_args(gather(used.inputs, 0), gather(used.outputs, used.inputs.size()),
                     scratch_[used.arena]);
}

/// All shapes follow from those of the graph's inputs, and all other memory is the executor's own.
Digest Executor::key_of_series(std::size_t first_step) const {
  Digest key{{serial_, first_step}};
  for (const std::size_t slot : plan_->map_->graph_inputs) {
    const Tensor& input = views_[slot];
    const DeviceAddress address = input.device() ? input.address() : DeviceAddress{};
    key = key.then({{reinterpret_cast<std::uintptr_t>(address.buffer), address.offset}});
    if (input.shape().rank() > 0) key = key.then({{static_cast<std::uint64_t>(input.shape()[0])}});
  }
  return key;
}

void Executor::run_steps() {
  const std::vector<Plan::Step>& steps = plan_->steps_;
  const std::vector<SlotMap::StepSlots>& slots = plan_->map_->steps;
  for (std::size_t first = 0, end = 0; first < steps.size(); first = end) {
    for (const auto [from, to] : slots[first].before) copy(views_[from], views_[to]);
    end = first + 1;
    while (end < steps.size() && slots[end].continues) ++end;
    for (std::size_t i = first; i < end; ++i)
      ops::check_values(steps[i].node.op, gather(slots[i].checked, 0));
    if (end == first + 1) {
      steps[first].kernel->run(args_of(first));
    } else {
      const auto call_at = [&](std::size_t i) {
        return Series::Call{*steps[first + i].kernel, args_of(first + i)};
      };
      steps[first].kernel->run_series({key_of_series(first), end - first, call_at});
    }
    for (const auto [from, to] : slots[end - 1].after) {
      if (views_[to].defined()) copy(views_[from], views_[to]);
    }
    if (!written_) continue;
    const std::vector<std::size_t>& results = plan_->map_->graph_outputs;
    for (const std::size_t slot : slots[end - 1].outputs) {
      const auto found = std::ranges::find(results, slot);
      if (found != results.end() && !written_(static_cast<std::size_t>(found - results.begin())))
        return;
    }
  }
}

}  // namespace anybit
