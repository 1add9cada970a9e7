// A model's graph, cut after each addition to its residual stream. Many texts can then go through
// one *stage* before any goes through the next, and only that stage's weights are in memory.
#pragma once

#include <map>

#include "quantize/source.hpp"

namespace anybit::quantizer {

/// A text on its way through the stages.
struct Stream {
  Tokens tokens;
  /// What the later stages need of the earlier, by the values' numbers in the whole graph.
  std::map<std::size_t, Tensor> carried = {};
};

/// A matrix, where a stage multiplies with it or looks tokens up in it.
struct Use {
  std::string name;
  /// None for a lookup.
  ir::ValueId input;
};

struct Stage {
  /// The values that it takes over, and those that it hands on. The last hands on the logits.
  std::vector<ir::ValueId> taken, handed_on;
  std::vector<Use> uses;
};

std::vector<Stage> cut_into_stages(const ir::Graph& graph);

/// A stage with its weights.
class StageRunner {
 public:
  /// It computes `wanted`. `others` has weights to take in place of the source's.
  StageRunner(Source& source, const Stage& stage, std::vector<ir::ValueId> wanted,
              const std::map<std::string, Tensor>& others = {});

  /// By the values' numbers, as `Stream::carried`.
  std::map<std::size_t, Tensor> run(const Stream& stream);

 private:
  std::vector<ir::ValueId> wanted_;
  /// The values of the whole graph that are its inputs.
  std::vector<ir::ValueId> inputs_;
  const ir::Graph& whole_;
  std::optional<Executor> executor_;
};

}  // namespace anybit::quantizer
