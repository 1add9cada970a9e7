#include "llm/state/recurrent_states.hpp"

namespace anybit::llm {
namespace {

constexpr std::size_t kCheckpointInterval = 256;

void mark_if_checkpoint(RecurrentStates::State& state, const Landmarks& landmarks) {
  const std::size_t at = state.position;
  state.lasting |= at == landmarks.near_end || landmarks.is_fork(at) ||
                   (at < landmarks.near_end && at % kCheckpointInterval == 0);
}

}  // namespace

std::size_t RecurrentStates::reach(std::size_t length) const {
  std::size_t found = 0;
  for (const State& state : all()) {
    if (state.position <= length) found = state.position;
  }
  return found;
}

void RecurrentStates::rewind(std::size_t length) noexcept {
  while (states_.size() > committed_ || (!states_.empty() && states_.back().position > length))
    states_.pop_back();
  committed_ = states_.size();
  reserved_ = {};
}

void RecurrentStates::append(std::size_t position, Slot slot) {
  states_.push_back({position, std::move(slot), true});
  committed_ = states_.size();
}

void RecurrentStates::reserve() {
  if (states_.empty() || states_.back().slot.has_other_holders()) {
    pool_.recurrent.make_writable(reserved_);
  } else {
    reserved_ = {};
  }
}

void RecurrentStates::begin(const Landmarks& landmarks, std::size_t drafts,
                            std::span<std::int32_t> from, std::span<std::int32_t> to) {
  for (std::size_t i = states_.size(); i-- > 1;) {
    if (is_kept(states_[i - 1], landmarks.step)) continue;
    drop(i - 1);
    --committed_;
  }
  for (std::size_t row = 0; row < from.size(); ++row) {
    from[row] = states_.empty() ? -1 : states_.back().slot.index();
    if (states_.empty()) {
      states_.push_back({1, std::move(reserved_), false});
    } else {
      advance(landmarks, row + drafts >= from.size());
    }
    to[row] = states_.back().slot.index();
  }
}

/// The next state takes the place of the last, unless that is to be kept or another holds it.
void RecurrentStates::advance(const Landmarks& landmarks, bool keeps) {
  State& last = states_.back();
  const std::size_t at = last.position;
  mark_if_checkpoint(last, landmarks);
  keeps |= landmarks.step > 1 && at > landmarks.near_end && at % landmarks.step == 0;
  Slot next = last.slot.has_other_holders() ? std::move(reserved_)
              : keeps || last.lasting       ? pool_.take_spare()
                                            : Slot();
  if (!next) {
    next = std::move(last.slot);
    pool_.recurrent.make_writable(next);
    states_.pop_back();
    committed_ = std::min(committed_, states_.size());
  }
  states_.push_back({at + 1, std::move(next), false});
}

/// An older checkpoint goes if the gap that it leaves is small beside the way to the last one.
void RecurrentStates::commit(const Landmarks& landmarks) {
  mark_if_checkpoint(states_.back(), landmarks);
  std::size_t end = 0;
  for (std::size_t i = states_.size(); i-- > 0;) {
    if (end == 0) {
      if (states_[i].lasting) end = states_[i].position;
      continue;
    }
    const std::size_t after = states_[i + 1].position;
    const std::size_t gap = after - (i == 0 ? 0 : states_[i - 1].position);
    if (gap <= std::max(kCheckpointInterval, end - after) &&
        !landmarks.is_fork(states_[i].position))
      drop(i);
  }
  committed_ = states_.size();
}

}  // namespace anybit::llm
