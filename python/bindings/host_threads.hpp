#pragma once

#include <optional>

#include "anybit/core/parallel.hpp"

namespace anybit::python {

/// While it lives, the calling thread's kernels run on PyTorch's threads.
///
/// Those spin for a while after each of its ops, and would take the cores from a pool of ours. So
/// this borrows the OpenMP runtime that is already in the process; it never loads one. Without one,
/// it uses that many threads of anybit's own pool.
class HostThreads final : Scheduler {
 public:
  /// With 0 threads it does nothing.
  explicit HostThreads(int threads);

 private:
  int threads() const override { return threads_; }
  void run(int threads, FunctionRef<void(int)> work) override;

  int threads_;
  std::optional<SchedulerScope> scope_;
};

}  // namespace anybit::python
