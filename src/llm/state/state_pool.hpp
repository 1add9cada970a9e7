// The memory for the states of some sequences: those of an engine, or the one of a session.
#pragma once

#include "llm/state/slot_pool.hpp"

namespace anybit::llm {

inline constexpr auto kPageTokens = static_cast<std::size_t>(ops::kPageTokens);
constexpr std::size_t pages_for(std::size_t tokens) {
  return (tokens + kPageTokens - 1) / kPageTokens;
}

/// The model must outlive it, and it must outlive its sequences.
class StatePool {
 public:
  /// For a pool whose sequences find each other's slots.
  struct Sharing {
    /// What its users mean to hold at most.
    std::size_t budget;
    /// How far the pages may grow to keep idle ones. The other kinds get a part of that.
    std::size_t idle_bytes;
  };
  /// What the pool keeps of idle slots, unless it is told otherwise.
  static constexpr std::size_t kUsualIdleBytes = std::size_t{256} << 20;

  explicit StatePool(const Model& model, std::int64_t sequences = 1,
                     const std::optional<Sharing>& sharing = {});

  /// A slot for a recurrent state that a sequence can do without, such as a checkpoint. It gives
  /// none if those have taken their share, or the memory limit is near.
  Slot take_spare();

  const ModelInfo& info;
  const bool shares;
  /// As in `Sharing`.
  const std::size_t idle_bytes;
  SlotPool pages, windows, recurrent;

 private:
  std::size_t most_recurrent_;
};

}  // namespace anybit::llm
