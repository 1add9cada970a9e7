#pragma once

#include <cstdint>

#include "anybit/core/function_ref.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// How many threads an op uses, the caller's included. Until it is set: ANYBIT_NUM_THREADS, else
/// the cores that the affinity mask and the cgroup quota allow. Hyperthreads count up to four in
/// all.
int get_num_threads();
/// 0 restores the default. No result depends on the count, but an f32 sum of `scatter_reduce`.
void set_num_threads(int threads);

/// Calls `body(begin, end)` on pieces that cover [0, count) exactly once. A piece starts at a
/// multiple of `grain`; which thread gets it is not fixed. The first exception is rethrown.
///
/// May be called from inside `body`, from several threads at once, and in the child after `fork`.
/// A call that finds the workers busy runs on its own thread.
void parallel_for(std::int64_t count, std::int64_t grain,
                  FunctionRef<void(std::int64_t, std::int64_t)> body);

/// Where `parallel_for` gets its threads. A host with a pool of its own, such as PyTorch, supplies
/// one, because two pools that spin on the same cores slow each other down.
class Scheduler {
 public:
  virtual ~Scheduler() = default;
  virtual int threads() const = 0;
  /// Calls `work(i)` for distinct i in [0, threads) and returns when those calls have. One call is
  /// enough to finish the job, so a busy scheduler may make just one. `work` does not throw.
  virtual void run(int threads, FunctionRef<void(int)> work) = 0;
};

/// `Scheduler::run` on anybit's own pool, for a scheduler that cannot always use its host's.
void run_on_own_pool(int threads, FunctionRef<void(int)> work);

/// Sends the calling thread's `parallel_for`s to `scheduler` for this object's lifetime.
class SchedulerScope {
 public:
  explicit SchedulerScope(Scheduler& scheduler);
  ~SchedulerScope();
  SchedulerScope(const SchedulerScope&) = delete;
  SchedulerScope& operator=(const SchedulerScope&) = delete;

 private:
  Scheduler* outer_;
};

}  // namespace anybit
#pragma GCC visibility pop
