#include "anybit/runtime/executor.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "runtime/run_once.hpp"

namespace anybit {
namespace {

/// Copying such a view touches no reference count, and keeps nothing of the caller's alive.
Tensor view_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.writable()) return Tensor::borrow(static_cast<void*>(tensor.raw()), tensor.type());
  return Tensor::borrow(static_cast<const void*>(tensor.raw()), tensor.type());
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
    : plan_(std::move(plan)),
      arena_(Tensor::empty(DType::u8, {static_cast<std::int64_t>(plan_->arena_bytes())})) {
  for (std::size_t i = 0; i < plan_->graph_.value_count(); ++i) {
    types_.push_back(plan_->graph_.type({i}));
    views_.push_back(view_of(plan_->constants_[i]));
  }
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
    check_output("graph", outputs[i], types_[ids[i].index], inputs);
    views_[ids[i].index] = view_of(outputs[i]);
  }
  run_steps();
}

std::vector<Tensor> Executor::run(std::span<const Tensor> inputs) {
  bind_inputs(inputs);
  std::vector<Tensor> outputs;
  for (const ir::ValueId id : plan_->graph_.outputs()) {
    views_[id.index] = view_of(outputs.emplace_back(Tensor::empty(types_[id.index])));
  }
  run_steps();
  return outputs;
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
    types_current_ = types_current_ && types_[id.index] == inputs[i].type();
    types_[id.index] = inputs[i].type();
    views_[id.index] = view_of(inputs[i]);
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
      if (const auto offset = plan_->offsets_[id.index]) {
        views_[id.index] = Tensor::borrow(static_cast<void*>(arena_.raw() + *offset), outputs[i]);
      }
    }
  }
  types_current_ = true;
}

void Executor::run_steps() {
  for (const Plan::Step& step : plan_->steps_) {
    const ir::Node& node = step.node;
    const std::span inputs(step_tensors_.data(), node.inputs.size());
    const std::span outputs(step_tensors_.data() + inputs.size(), node.outputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = node.inputs[i] ? views_[node.inputs[i].index] : Tensor();
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) outputs[i] = views_[node.outputs[i].index];
    ops::check_values(node.op, inputs);
    step.kernel->run({inputs, outputs, arena_.raw() + plan_->scratch_offset_});
  }
}

}  // namespace anybit
