#include "core/thread_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <system_error>
#include <thread>

#include "anybit/core/parallel.hpp"
#include "core/host.hpp"

namespace anybit {
namespace {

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
  gate_.open(threads);
  if (first_sleeper_ < threads) {
    const std::lock_guard lock(mutex_);
    first_sleeper_ = INT32_MAX;
    wake_.notify_all();
  }

  work(0);

  gate_.close();
  for (int worker = 1; worker < threads; ++worker) {
    while (!spin_briefly([&] { return !gate_.is_inside(worker); })) {
    }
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
    const std::vector<host::Core> cores = host::usable_cores();
    for (; workers_ < count; ++workers_) {
      const int index = workers_ + 1;
      std::thread([this, index, cpus = host::cpus_for(index, get_num_threads(), cores)] {
        host::keep_thread_on(cpus);
        serve(index);
      }).detach();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads do the same job.
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

std::int64_t ThreadPool::wait_for_job(int index, std::int64_t last_notice) {
  std::int64_t notice = 0;
  const auto wanted = [&] {
    notice = gate_.notice();
    return notice != last_notice && Gate<>::invites(notice, index);
  };
  const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
  do {
    if (spin_briefly(wanted)) return notice;
  } while (std::chrono::steady_clock::now() < give_up);

  // We announce ourselves and then look for a job; the caller posts a job and then looks for
  // sleepers. Both are sequentially consistent, so one of us sees the other.
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] {
    first_sleeper_ = std::min(first_sleeper_.load(), index);
    return wanted();
  });
  return notice;
}

void ThreadPool::serve(int index) {
  for (std::int64_t notice = 0;;) {
    notice = wait_for_job(index, notice);
    gate_.join(notice, index, [&] { (*work_)(index); });
  }
}

}  // namespace anybit
