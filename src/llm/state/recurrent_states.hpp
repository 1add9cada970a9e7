// A sequence's recurrent states: its latest, and earlier ones that it can go back to.
//
// While a prompt is read, a checkpoint is kept every 256 tokens, and older ones are thinned out. So
// going back n tokens into a prompt costs at most n or 256 more, and a long prompt keeps about a
// dozen checkpoints.
#pragma once

#include <algorithm>
#include <array>

#include "llm/state/state_pool.hpp"

namespace anybit::llm {

/// The places that a sequence expects to be asked to go back to.
struct Landmarks {
  /// Just before the prompt's end, where the next turn of a chat tends to differ.
  std::size_t near_end = 0;
  /// Where other prompts part from this one, or 0.
  std::array<std::size_t, 4> forks = {};
  /// All of those are multiples of this.
  std::size_t step = 1;

  bool is_fork(std::size_t position) const { return std::ranges::count(forks, position) != 0; }
};

class RecurrentStates {
 public:
  struct State {
    /// How many tokens have gone into it.
    std::size_t position;
    Slot slot;
    /// It is a checkpoint, and stays when the sequence has gone on.
    bool lasting;
  };

  explicit RecurrentStates(StatePool& pool) : pool_(pool) {}

  /// By position.
  std::span<State> all() { return std::span(states_).first(committed_); }
  std::span<const State> all() const { return std::span(states_).first(committed_); }
  /// The most tokens, up to `length`, that it has a state of.
  std::size_t reach(std::size_t length = SIZE_MAX) const;
  /// Whether it is worth storing: a checkpoint, or the state of the last whole step.
  bool is_kept(const State& state, std::size_t step) const {
    return state.lasting || state.position == reach() / step * step;
  }
  /// Drops the states of more tokens, and those that have not been committed.
  void rewind(std::size_t length) noexcept;
  /// A checkpoint that is later than all that it has.
  void append(std::size_t position, Slot slot);

  /// Takes the slot that the next row needs, if it cannot use the last. Throws OutOfMemory.
  void reserve();
  /// After `reserve`, gives the next rows their slots, as the recurrent ops take them. It can go
  /// back to before each of the last `drafts` rows. Until `commit`, it does not count on anything
  /// that the rows write.
  void begin(const Landmarks& landmarks, std::size_t drafts, std::span<std::int32_t> from,
             std::span<std::int32_t> to);
  void commit(const Landmarks& landmarks);

 private:
  void advance(const Landmarks& landmarks, bool keeps);
  void drop(std::size_t index) noexcept {
    states_.erase(states_.begin() + static_cast<std::ptrdiff_t>(index));
  }

  StatePool& pool_;
  std::vector<State> states_;
  Slot reserved_;
  /// The states from here on are being written.
  std::size_t committed_ = 0;
};

}  // namespace anybit::llm
