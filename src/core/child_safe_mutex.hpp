#pragma once

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <new>
#include <utility>

#include "core/process_wide.hpp"

namespace anybit {

/// A mutex that is open in a forked child, even if a thread that did not come along held it.
/// `fork` does not wait for it, so it suits long work, and work that may itself fork.
class ChildSafeMutex {
 public:
  void lock() {
    if (process_ != getpid()) take_over();
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }

  /// With the lock held: whether a fork has cut a holder's work short since the last call.
  bool take_interrupted() { return std::exchange(interrupted_, false); }

 private:
  struct Takeover {};

  void take_over() {
    const ProcessWide<Takeover> alone;
    if (process_ == getpid()) return;
    if (mutex_.try_lock()) {
      mutex_.unlock();
    } else {
      interrupted_ = true;
      new (&mutex_) std::mutex;
    }
    process_ = getpid();
  }

  std::mutex mutex_;
  std::atomic<pid_t> process_ = getpid();
  bool interrupted_ = false;
};

}  // namespace anybit
