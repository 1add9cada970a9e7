#pragma once

#include <pthread.h>

#include <mutex>

namespace anybit {

/// Locked access to the process's one `State`.
///
/// The state is never destroyed, because tensors and threads may outlive static destructors. The
/// lock is held across `fork`, so the child gets a consistent state and an open lock; there
/// `State::after_fork()` is called, if it exists. Do not hold two such locks at once.
template <class State>
class ProcessWide {
 public:
  ProcessWide() : lock_(slot().mutex) {}
  State* operator->() const { return &slot().state; }
  State& operator*() const { return slot().state; }

 private:
  struct Slot {
    std::mutex mutex;
    State state;
  };

  static Slot& slot() {
    static Slot* const instance = create();
    return *instance;
  }

  static Slot* create() {
    auto* created = new Slot;
    pthread_atfork([] { slot().mutex.lock(); }, [] { slot().mutex.unlock(); }, in_child);
    return created;
  }

  static void in_child() {
    if constexpr (requires(State& state) { state.after_fork(); }) slot().state.after_fork();
    slot().mutex.unlock();
  }

  std::lock_guard<std::mutex> lock_;
};

}  // namespace anybit
