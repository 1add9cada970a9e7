// A model's graph, cut into *stages*. Many texts can then go through one stage before any goes
// through the next, and only that stage's weights are in memory.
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

using Streams = std::vector<Stream>;

/// A matrix, where a stage multiplies with it or looks tokens up in it.
struct Use {
  std::string name;
  /// None for a lookup.
  ir::ValueId input = {};
  /// For a stack of experts: those that each token has chosen, and their shares of its result.
  ir::ValueId experts = {}, shares = {};
  std::int64_t expert_count = 1;
  /// What the product is added to, if the stage has taken that over.
  ir::ValueId residual = {};

  /// A tied table has two uses, and this tells them apart.
  std::string label() const { return input ? name : name + ", looked up"; }
};

struct Stage {
  /// The values that it takes over, and those that it hands on. The last hands on the logits.
  std::vector<ir::ValueId> taken, handed_on;
  /// Routers are left out.
  std::vector<Use> uses;
  /// After an addition to the residual stream, little is handed on.
  bool has_sum = false;
};

/// With `before_products`, a stage takes over the inputs of all its products.
enum class Cut : bool { after_sums, before_products };
std::vector<Stage> cut_into_stages(const Source& source, Cut cut);

/// A stage with its weights.
class StageRunner {
 public:
  /// It computes `wanted`. `others` has weights to take in place of the source's.
  StageRunner(Source& source, const Stage& stage, std::vector<ir::ValueId> wanted,
              const std::map<std::string, Tensor>& others = {});

  /// By the values' numbers, as `Stream::carried`.
  std::map<std::size_t, Tensor> run(const Stream& stream);
  /// Each stream then carries what was wanted.
  void advance(Streams& streams) {
    for (Stream& stream : streams) stream.carried = run(stream);
  }

 private:
  std::vector<ir::ValueId> wanted_;
  /// The values of the whole graph that are its inputs.
  std::vector<ir::ValueId> inputs_;
  const ir::Graph& whole_;
  std::optional<Executor> executor_;
};

}  // namespace anybit::quantizer
