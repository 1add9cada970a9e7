#include "core/thread_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <system_error>
#include <thread>

namespace anybit {
namespace {

constexpr std::uint64_t kOpen = 1U << 15;
constexpr std::uint64_t kInside = kOpen - 1;

std::uint64_t job_of(std::uint64_t state) { return state >> 32; }
int threads_of(std::uint64_t state) { return static_cast<int>((state >> 16) & 0xFFFF); }

// Longer than the gap between two ops or two tokens, and far shorter than a time slice.
constexpr auto kSpinTime = std::chrono::microseconds(500);

/// One round of waiting. The yield lets a thread with work run when the cores are oversubscribed.
template <class Condition>
bool spin_briefly(const Condition& done) {
  for (int i = 0; i < 128; ++i) {
    if (done()) return true;
#if defined(__x86_64__) || defined(__i386__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

void ThreadPool::run(int threads, FunctionRef<void(int)> work) {
  if (busy_.exchange(true, std::memory_order_acquire)) return work(0);
  if (workers_ < threads - 1) start_workers(threads - 1);

  work_ = &work;
  const std::uint64_t job = job_of(state_.load(std::memory_order_relaxed)) + 1;
  state_ = job << 32 | static_cast<std::uint64_t>(threads) << 16 | kOpen;
  if (first_sleeper_ < threads) {
    const std::lock_guard lock(mutex_);
    first_sleeper_ = INT32_MAX;
    wake_.notify_all();
  }

  work(0);

  state_ &= ~kOpen;
  while (!spin_briefly([&] { return (state_ & kInside) == 0; })) {
  }
  busy_.store(false, std::memory_order_release);
}

void ThreadPool::start_workers(int count) {
  // Workers inherit this mask, which leaves the program's signals to the program's threads.
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  try {
    for (; workers_ < count; ++workers_)
      std::thread(&ThreadPool::serve, this, workers_ + 1).detach();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads do the same job.
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

std::uint64_t ThreadPool::wait_for_job(int index, std::uint64_t last_job) {
  std::uint64_t state = 0;
  const auto wanted = [&] {
    state = state_;
    return job_of(state) != last_job && index < threads_of(state);
  };
  const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
  do {
    if (spin_briefly(wanted)) return state;
  } while (std::chrono::steady_clock::now() < give_up);

  // We announce ourselves and then look for a job; the caller posts a job and then looks for
  // sleepers. Both are sequentially consistent, so one of us sees the other.
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] {
    first_sleeper_ = std::min(first_sleeper_.load(), index);
    return wanted();
  });
  return state;
}

void ThreadPool::serve(int index) {
  for (std::uint64_t job = 0;;) {
    std::uint64_t state = wait_for_job(index, job);
    job = job_of(state);
    while (job_of(state) == job && (state & kOpen) != 0) {
      if (state_.compare_exchange_weak(state, state + 1)) {
        (*work_)(index);
        --state_;
        break;
      }
    }
  }
}

}  // namespace anybit
