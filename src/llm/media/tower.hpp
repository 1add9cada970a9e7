// A model's tower. Its shapes are checked when the model loads, and its weights are read when the
// first medium comes. Any thread may use it.
#pragma once

#include "anybit/llm/model.hpp"
#include "core/child_safe_mutex.hpp"
#include "io/adapter.hpp"
#include "io/checkpoint.hpp"

namespace anybit::llm {

class Tower {
 public:
  /// That of the model in `checkpoint`, or none. `options` have their quantization
  /// settled. For a model that also takes text, what is wrong with it becomes `TowerInfo::fault`.
  static TowerInfo find(const io::Checkpoint& checkpoint, const std::optional<io::Adapter>& adapter,
                        const ModelOptions& options, const Registry& registry);

  Tower(io::Checkpoint checkpoint, std::optional<io::Adapter> adapter, ModelOptions options,
        Registry registry);

  Digest digest() const;
  /// f32[rows, width] for what `Medium::read` gives.
  Tensor encode(const Tensor& medium) const;

 private:
  struct Graph;
  struct Loaded {
    std::shared_ptr<const Plan> plan;
    std::vector<std::function<Tensor(const Tensor&)>> makers;
  };
  const Loaded& loaded() const;

  io::Checkpoint checkpoint_;
  std::optional<io::Adapter> adapter_;
  ModelOptions options_;
  Registry registry_;
  /// Each covers what follows it.
  mutable ChildSafeMutex hashing_;
  mutable std::optional<Digest> digest_;
  mutable ChildSafeMutex loading_;
  mutable Loaded loaded_;
};

}  // namespace anybit::llm
