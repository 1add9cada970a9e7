#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anybit/runtime/registry.hpp"

namespace anybit {

/// Told how much of a long job is done. It may throw to cancel the job.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

/// A graph made ready to run: nodes on constants are folded, every other node has a backend and a
/// kernel, weights are packed and memory is laid out. Immutable, so threads can share it.
class Plan {
 public:
  struct Step {
    ir::Node node;
    std::shared_ptr<const Backend> backend;
    std::unique_ptr<Kernel> kernel;
  };

  /// Each constant is freed as soon as it has been folded or packed, so move the graph in.
  Plan(ir::Graph graph, const Registry& registry, const Progress& progress = {});

  const std::vector<Step>& steps() const { return steps_; }
  /// The working memory of one executor.
  std::size_t arena_bytes() const { return arena_bytes_; }

 private:
  friend class Executor;

  void lay_out_memory();

  ir::Graph graph_;
  std::vector<Step> steps_;
  /// By value: the data of the constants that steps still read, and the places in the arena.
  std::vector<Tensor> constants_;
  std::vector<std::optional<std::size_t>> offsets_;
  std::size_t scratch_offset_ = 0;
  std::size_t arena_bytes_ = 0;
};

/// A plan and the working memory to run it. For one thread at a time.
class Executor {
 public:
  explicit Executor(std::shared_ptr<const Plan> plan);

  /// Writes into `outputs`, in the graph's order. Allocates nothing.
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  /// The same, into new tensors.
  std::vector<Tensor> run(std::span<const Tensor> inputs);

 private:
  void bind_inputs(std::span<const Tensor> inputs);
  void infer_types();
  void run_steps();

  std::shared_ptr<const Plan> plan_;
  Tensor arena_;
  /// By value: its type in this run, and a view that owns nothing.
  std::vector<TensorType> types_;
  std::vector<Tensor> views_;
  bool types_current_ = false;
  /// Reused from step to step.
  std::vector<std::optional<TensorType>> step_types_;
  std::vector<Tensor> step_tensors_;
};

}  // namespace anybit
