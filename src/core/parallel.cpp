#include "anybit/core/parallel.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <memory>
#include <utility>

#include "anybit/core/shape.hpp"
#include "core/background.hpp"
#include "core/host.hpp"
#include "core/teamwork.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"

namespace anybit {
namespace {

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
  if (!text) return std::min(host::useful_threads(), kMaxThreads);
  int threads = 0;
  const char* const end = text->data() + text->size();
  if (std::from_chars(text->data(), end, threads).ptr != end || threads < 1 ||
      threads > kMaxThreads) {
    throw InvalidArgument(concat("ANYBIT_NUM_THREADS is '", *text,
                                 "', but must be a whole number from 1 to ", kMaxThreads));
  }
  return threads;
}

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
  const auto run_slice = [&](std::int64_t first, std::int64_t last) {
    parallel_for(last - first, grain,
                 [&](std::int64_t begin, std::int64_t end) { body(first + begin, first + end); });
  };
  if (Background::run_in_slices(count, grain * 4 * threads, run_slice)) return;
  if (threads == 1) return body(0, count);

  Job<> job(count, grain, threads, body);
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
