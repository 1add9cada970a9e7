#include "llm/state/state_pool.hpp"

#include <algorithm>

namespace anybit::llm {
namespace {

/// The recurrent states for checkpoints and draft tokens, of all sequences together.
constexpr std::size_t kSpareStates = 32;

SlotPool::Growth growth_of(const ModelInfo& info, StateKind kind,
                           const std::optional<StatePool::Sharing>& sharing) {
  const bool paged = kind != StateKind::recurrent;
  // Small steps for a session, so that a short conversation never pays for a long one.
  const std::size_t context = pages_for(static_cast<std::size_t>(info.planned_positions));
  if (!sharing) return paged ? SlotPool::Growth{8, 4, context} : SlotPool::Growth{2, 0, kMostSlots};

  // A model may have no tensors in its pages, but their names take memory too.
  const std::size_t bytes = info.slot_bytes(kind) != 0 ? info.slot_bytes(kind) : 1 << 14;
  // No kind can use another's memory, so each of several keeps only a part of the budget idle.
  const bool is_mixed = info.window != 0 || info.slot_bytes(StateKind::recurrent) != 0;
  std::size_t idle_bytes = std::min(sharing->idle_bytes, sharing->budget / (is_mixed ? 4 : 1));
  if (kind != StateKind::pages) idle_bytes = std::min(idle_bytes, StatePool::kUsualIdleBytes);
  const std::size_t ceiling = std::min<std::size_t>(sharing->budget / bytes, kMostSlots);
  const std::size_t for_idle = std::min(idle_bytes / bytes, ceiling);
  // Memory that is not written yet takes up no RAM, so large steps cost little, and copy less.
  return {paged ? 1U : 2U, std::min<std::size_t>(for_idle / 8, 1024) + 1, ceiling, for_idle};
}

}  // namespace

StatePool::StatePool(const Model& model, std::int64_t sequences,
                     const std::optional<Sharing>& sharing)
    : info(model.info()),
      shares(sharing.has_value()),
      idle_bytes(sharing ? sharing->idle_bytes : 0),
      pages(model, StateKind::pages, growth_of(info, StateKind::pages, sharing)),
      windows(model, StateKind::window, growth_of(info, StateKind::window, sharing)),
      recurrent(model, StateKind::recurrent, growth_of(info, StateKind::recurrent, sharing)),
      most_recurrent_(static_cast<std::size_t>(sequences) + kSpareStates) {}

Slot StatePool::take_spare() {
  try {
    if (recurrent.held() < most_recurrent_) return recurrent.take();
  } catch (const OutOfMemory&) {
    most_recurrent_ = recurrent.held();
  }
  return {};
}

}  // namespace anybit::llm
