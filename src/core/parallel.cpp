#include "anybit/core/parallel.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <exception>
#include <memory>
#include <utility>

#include "anybit/core/atomics.hpp"
#include "anybit/core/shape.hpp"
#include "core/host.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"

namespace anybit {
namespace {

constexpr int kMaxThreads = 1024;

std::atomic<int> chosen_threads{0};
std::atomic<int> default_threads{0};
std::atomic<ThreadPool*> current_pool{nullptr};
thread_local Scheduler* thread_scheduler = nullptr;

// A child has none of the workers, and perhaps another affinity mask. The old pool is abandoned:
// its lock may be held by a thread that no longer exists.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  current_pool = nullptr;
  default_threads = 0;
});

ThreadPool& pool() {
  ThreadPool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<ThreadPool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

int find_default_threads() {
  const auto text = environment("ANYBIT_NUM_THREADS");
  if (!text) return std::min(host::usable_cpus(), kMaxThreads);
  int threads = 0;
  const char* const end = text->data() + text->size();
  if (std::from_chars(text->data(), end, threads).ptr != end || threads < 1 ||
      threads > kMaxThreads) {
    throw InvalidArgument(concat("ANYBIT_NUM_THREADS is '", *text,
                                 "', but must be a whole number from 1 to ", kMaxThreads));
  }
  return threads;
}

/// Each thread starts on a contiguous share of its own, which keeps its memory accesses in one
/// stream, and then helps with what is left of the others'.
class Job {
 public:
  Job(std::int64_t count, std::int64_t grain, int threads,
      FunctionRef<void(std::int64_t, std::int64_t)> body)
      : count_(count), grain_(grain), shares_(std::min(threads, kMaxShares)), body_(body) {
    const std::int64_t grains = ceil_div(count, grain);
    for (int i = 0; i < shares_; ++i) {
      share_[i].next = grains * i / shares_;
      share_[i].end = grains * (i + 1) / shares_;
    }
  }

  void work(int thread) noexcept {
    try {
      for (int i = 0; i < shares_; ++i) drain(share_[(thread + i) % shares_]);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  static constexpr int kMaxShares = 64;

  struct alignas(64) Share {
    /// Used atomically; a plain integer so that unused ones cost nothing.
    std::int64_t next;
    std::int64_t end;
  };

  /// Pieces shrink as the share empties: few of them, and yet the threads finish together.
  void drain(Share& share) {
    std::int64_t first = atomics::load(&share.next, atomics::Order::relaxed);
    while (first < share.end && !failed_.load(std::memory_order_relaxed)) {
      const std::int64_t last = first + ceil_div(share.end - first, 4);
      const auto [seen, taken] =
          atomics::compare_and_swap(&share.next, first, last, atomics::Order::relaxed);
      if (taken) body_(first * grain_, std::min(last * grain_, count_));
      first = taken ? last : seen;
    }
  }

  Share share_[kMaxShares];
  std::int64_t count_;
  std::int64_t grain_;
  int shares_;
  FunctionRef<void(std::int64_t, std::int64_t)> body_;
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

}  // namespace

int get_num_threads() {
  if (thread_scheduler != nullptr) return std::clamp(thread_scheduler->threads(), 1, kMaxThreads);
  if (const int chosen = chosen_threads; chosen != 0) return chosen;
  if (const int known = default_threads; known != 0) return known;
  return default_threads = find_default_threads();
}

void set_num_threads(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    throw InvalidArgument(concat("set_num_threads: threads is ", threads,
                                 ", but must be from 1 to ", kMaxThreads,
                                 ", or 0 for the default"));
  }
  chosen_threads = threads;
  default_threads = 0;
}

void parallel_for(std::int64_t count, std::int64_t grain,
                  FunctionRef<void(std::int64_t, std::int64_t)> body) {
  if (count <= 0) return;
  grain = std::max<std::int64_t>(grain, 1);
  if (count <= grain) return body(0, count);
  const auto threads =
      static_cast<int>(std::min<std::int64_t>(get_num_threads(), ceil_div(count, grain)));
  if (threads == 1) return body(0, count);

  Job job(count, grain, threads, body);
  const auto work = [&job](int thread) { job.work(thread); };
  if (thread_scheduler != nullptr) {
    thread_scheduler->run(threads, work);
  } else {
    pool().run(threads, work);
  }
  job.rethrow_failure();
}

void run_on_own_pool(int threads, FunctionRef<void(int)> work) {
  pool().run(std::clamp(threads, 1, kMaxThreads), work);
}

SchedulerScope::SchedulerScope(Scheduler& scheduler)
    : outer_(std::exchange(thread_scheduler, &scheduler)) {}

SchedulerScope::~SchedulerScope() { thread_scheduler = outer_; }

}  // namespace anybit
