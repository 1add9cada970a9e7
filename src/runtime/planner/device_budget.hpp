#pragma once

#include <map>
#include <set>
#include <vector>

#include "anybit/runtime/backend.hpp"

namespace anybit {

/// Says which of a graph's nodes fit their devices, when it is asked in the graph's order. Weights
/// may take seven eighths of a device's free memory, and the rest is for states and work. After the
/// first node whose weights do not fit, none goes there, so that values cross over only once.
class DeviceBudget {
 public:
  /// Null if the node may go there, and then its weights count. `constant` is by value.
  const char* objection(const Device& device, const ir::Graph& graph, const ir::Node& node,
                        const std::vector<bool>& constant);
  /// The bytes of the weights that were turned away.
  std::size_t refused() const { return refused_; }

 private:
  struct Account {
    std::size_t for_weights, for_work;
    bool full = false;
    /// The weights and states that are there, by value.
    std::set<std::size_t> held;
  };
  std::map<const Device*, Account> accounts_;
  std::size_t refused_ = 0;
};

}  // namespace anybit
