#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "anybit/runtime/registry.hpp"

namespace anybit {
struct PlacedNode;
struct SlotMap;
}  // namespace anybit

#pragma GCC visibility push(default)
namespace anybit {

/// Told how much of a long job is done. It may throw to cancel the job.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

/// A graph made ready to run: nodes on constants are folded, the others are fitted to their
/// backends and have kernels, weights are packed or on their device, and memory is laid out.
/// Immutable, so threads can share it.
class Plan {
 public:
  /// Not API.
  struct Step {
    ir::Node node;
    std::shared_ptr<const Backend> backend;
    std::unique_ptr<Kernel> kernel;
  };

  /// The nodes of one op that went the same way.
  struct Placement {
    std::string op;
    std::string backend;
    /// They ran once, while the plan was made.
    bool folded;
    /// Why the backends that were asked first declined, such as "opencl: it has no such kernel".
    std::vector<std::string> declined;
    std::size_t nodes;
    /// The graph's own ops that each was fused or lowered from; none if it is the graph's own.
    std::vector<std::string> stands_for;
  };

  /// What becomes of nodes whose weights their device has no room for.
  enum class Overflow : bool { throws, to_host };

  /// Each constant is freed as soon as it has been folded or packed, so move the graph in. With
  /// `to_host`, experts get only what a device has left after all other weights and `state_bytes`.
  Plan(ir::Graph graph, const Registry& registry, const Progress& progress = {},
       Overflow overflow = Overflow::throws, std::size_t state_bytes = 0);
  Plan(Plan&&) noexcept;
  ~Plan();

  /// For the names and types of its inputs and outputs. The nodes and the constants are gone.
  const ir::Graph& graph() const { return graph_; }
  const std::vector<Step>& steps() const { return steps_; }
  const std::vector<Placement>& placements() const { return placements_; }
  /// What can change the bits of its results: a line for each node that is not folded. Fusion
  /// changes no bits, so it is from before that. Not API.
  const std::string& arithmetic() const { return arithmetic_; }
  /// The working memory of one executor, on all devices.
  std::size_t arena_bytes() const;
  /// Of the weights that stayed on the host for lack of room.
  std::size_t overflow_bytes() const { return overflow_bytes_; }
  /// Where the graph's input number `index` must be. That is the host (null), except for one that
  /// is changed in place, such as a KV cache: it stays with the backend that changes it.
  Device* input_device(std::size_t index) const;
  /// The device on which the graph's output number `index` may be left; null if there is none.
  Device* output_device(std::size_t index) const;
  /// Whether a run is one series, on a backend that replays such.
  bool is_replayed() const;

 private:
  friend class Executor;

  void count(const PlacedNode& placed);
  void prepare(std::size_t index, const std::vector<Tensor>& constants,
               std::span<const std::optional<Digest>> fingerprints);

  ir::Graph graph_;
  std::vector<Step> steps_;
  std::vector<Placement> placements_;
  std::string arithmetic_;
  std::size_t overflow_bytes_ = 0;
  std::unique_ptr<SlotMap> map_;
};

/// A plan and the working memory to run it. For one thread at a time.
class Executor {
 public:
  explicit Executor(std::shared_ptr<const Plan> plan);

  /// Writes into `outputs`, which are on the host, in the graph's order. Allocates nothing. One
  /// that has an `output_device` may be undefined, and is then not copied.
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  /// The same, into new tensors.
  std::vector<Tensor> run(std::span<const Tensor> inputs);
  /// From now on, a run tells `written` the number of each output on the host as soon as that is
  /// there. If it gives false, the run ends. Not API.
  void watch(std::function<bool(std::size_t output)> written) { written_ = std::move(written); }
  /// An output on its `output_device`, as the last run has left it.
  const Tensor& device_output(std::size_t index) const;

 private:
  void bind_inputs(std::span<const Tensor> inputs);
  void infer_types();
  void run_steps();
  std::span<const Tensor> gather(const std::vector<std::size_t>& slots, std::size_t first);
  /// Valid until the next call of either.
  KernelArgs args_of(std::size_t step);
  Digest key_of_series(std::size_t first_step) const;

  std::shared_ptr<const Plan> plan_;
  /// No other executor of this process has it.
  std::uint64_t serial_;
  /// By device.
  std::vector<Tensor> arenas_;
  std::vector<Tensor> scratch_;
  /// By value, its type in this run.
  std::vector<TensorType> types_;
  /// By slot, a view that owns nothing.
  std::vector<Tensor> views_;
  bool types_current_ = false;
  std::function<bool(std::size_t)> written_;
  /// Reused from step to step.
  std::vector<std::optional<TensorType>> step_types_;
  std::vector<Tensor> step_tensors_;
};

}  // namespace anybit
#pragma GCC visibility pop
