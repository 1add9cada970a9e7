#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "anybit/core/function_ref.hpp"
#include "core/teamwork.hpp"

namespace anybit {

/// Worker threads that help one caller at a time. They are started on demand and never stop, so a
/// pool must never be destroyed.
///
/// A job stays open only while its caller works on it, and the caller then waits just for the
/// workers that joined. A worker that the system has not scheduled therefore delays nobody.
class ThreadPool {
 public:
  /// The contract of `Scheduler::run`.
  void run(int threads, FunctionRef<void(int)> work);

 private:
  void start_workers(int count);
  void serve(int index);
  std::int64_t wait_for_job(int index, std::int64_t last_notice);

  Gate<> gate_;
  alignas(64) const FunctionRef<void(int)>* work_ = nullptr;

  alignas(64) std::atomic<bool> busy_{false};
  int workers_ = 0;  // Guarded by busy_.

  // The lowest index of a sleeping worker. Changes under mutex_.
  alignas(64) std::atomic<int> first_sleeper_{INT32_MAX};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace anybit
