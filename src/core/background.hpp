// Long work on a thread of its own, which takes turns at the cores with its owner. Otherwise
// whichever of the two came second would find the thread pool busy, and run on one core.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "anybit/core/function_ref.hpp"

namespace anybit {

class Background {
 public:
  explicit Background(std::function<void()> work);
  /// Cancels the work, and waits for it.
  ~Background();
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;

  /// The work ends by an exception from its next `parallel_for`.
  void cancel() { set(is_cancelled_, true); }
  /// Gives whether the work has ended within so many seconds. Unless it was cancelled, this throws
  /// what it has thrown.
  bool wait(double seconds);
  /// Calls `own` while the work stays out of `parallel_for`.
  void interrupt(FunctionRef<void()> own);

  /// For `parallel_for`. If the caller is some such work, it calls `run(begin, end)` for slices of
  /// [0, count) that are short in time and begin at multiples of `step`, and gives true.
  static bool run_in_slices(std::int64_t count, std::int64_t step,
                            FunctionRef<void(std::int64_t, std::int64_t)> run);

 private:
  void set(bool& flag, bool value);

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_held_ = false, is_in_slice_ = false, is_cancelled_ = false, has_ended_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace anybit
