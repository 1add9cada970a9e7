// A model's own graph with an adapter whose matrices are inputs, followed by the loss and the
// gradients of those matrices.
//
//   tokens ─ layers ─┬─ head ─ logits ─ loss ─ back through the head ─┬─ back through the layers
//                    └─ the same for each further chunk of the rows ──┘
//
// The logits of all rows would take gigabytes, so the head takes them in *chunks*.
#pragma once

#include "anybit/train.hpp"
#include "llm/model_builder.hpp"

namespace anybit::train {

/// The outputs are the logits of each chunk, and then the gradients of the `matrices` that have
/// one.
struct TrainingGraph {
  /// Builds it.
  TrainingGraph(llm::ModelBuilder& b, const TrainerOptions& options,
                const std::filesystem::path& start);

  /// A and B of each module, in turns.
  struct Matrix {
    std::string module;
    Shape shape;
    /// Among the graph's inputs.
    std::size_t input;
    /// Undefined unless an adapter is the start.
    Tensor start;
    /// Not if it only helps to choose, as in an indexer.
    bool has_gradient = false;
  };
  std::vector<Matrix> matrices;

  /// For each chunk, the first of three inputs: its rows among the wanted ones, their labels, and
  /// their weights.
  std::vector<std::size_t> chunks;
  std::int64_t chunk_rows = 0;

  std::int64_t rank;
  double alpha;
  bool recomputes = false;
  io::Json config;

 private:
  ir::ValueId adapt(llm::ModelBuilder& b, ir::ValueId y, ir::ValueId x,
                    const llm::LinearLayer& layer, io::Adapter* start);
  void finish(llm::ModelBuilder& b, ir::ValueId x, FunctionRef<ir::ValueId(ir::ValueId)> logits_of,
              std::optional<bool> recompute);

  /// For each layer, the node of its first product that is adapted.
  std::vector<std::size_t> layers_;
};

}  // namespace anybit::train
