#include <sched.h>
#include <sys/wait.h>

#include <atomic>
#include <latch>
#include <thread>

#include "core/host.hpp"

#include "testing.hpp"

namespace anybit {
namespace {

bool covers_once(std::int64_t count, std::int64_t grain) {
  std::vector<int> visits(static_cast<std::size_t>(count));
  parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i)
      visits[static_cast<std::size_t>(i)] += begin % grain == 0 ? 1 : 2;
  });
  return std::count(visits.begin(), visits.end(), 1) == count;
}

/// Returns only if `threads` threads are inside one job at the same time.
void meet(int threads) {
  std::latch everyone(threads);
  parallel_for(threads, 1, [&](std::int64_t, std::int64_t) { everyone.arrive_and_wait(); });
}

bool child_succeeds(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Parallel, CoversTheRangeOnce) {
  for (const int threads : {1, 2, 5, 70}) {
    const ScopedThreads scope(threads);
    for (const std::int64_t count : {0, 1, 2, 63, 1000, 10007}) {
      for (const std::int64_t grain : {1, 7, 64}) EXPECT_TRUE(covers_once(count, grain));
    }
  }
}

TEST(Parallel, WakesWorkersThatWentToSleep) {
  for (const int threads : {5, 2, 3, 5}) {
    const ScopedThreads scope(threads);
    EXPECT_NO_THROW(meet(threads));
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

TEST(Parallel, IsReentrantAndSafeForConcurrentCallers) {
  const ScopedThreads scope(3);
  std::atomic<int> good = 0;
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int round = 0; round < 200; ++round) {
        parallel_for(5, 1, [&](std::int64_t begin, std::int64_t end) {
          for (; begin < end; ++begin) good += covers_once(50, 3) ? 1 : 0;
        });
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(good, 4 * 200 * 5);
}

void refuse(std::int64_t /*begin*/, std::int64_t /*end*/) { throw InvalidArgument("called"); }

TEST(Parallel, TakesAPlainFunction) {
  EXPECT_THAT([] { parallel_for(1, 1, refuse); }, fails_with<InvalidArgument>("called"));
}

TEST(Parallel, RethrowsAndStaysUsable) {
  const ScopedThreads scope(3);
  const auto fail_at_end = [](std::int64_t, std::int64_t end) {
    if (end == 100) throw InvalidArgument("the last piece");
  };
  EXPECT_THAT([&] { parallel_for(100, 1, fail_at_end); },
              fails_with<InvalidArgument>("last piece"));
  meet(3);
}

TEST(Parallel, WorksInTheChildOfABusyParent) {
#ifdef ANYBIT_TSAN
  GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
#endif
  const ScopedThreads scope(3);
  const Tensor x = random_floats({100000}, 1);
  const Tensor expected = silu(x);
  std::atomic<bool> stop = false;
  std::thread busy([&] {
    while (!stop) silu(x);
  });
  for (int round = 0; round < 20; ++round) {
    EXPECT_TRUE(child_succeeds([&] {
      meet(3);
      return same_bits(silu(x), expected);
    }));
  }
  stop = true;
  busy.join();
}

TEST(Parallel, DefaultFollowsAffinityAndEnvironment) {
#ifdef __linux__
  EXPECT_TRUE(child_succeeds([] {
    unsetenv("ANYBIT_NUM_THREADS");
    cpu_set_t one{};
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    return sched_setaffinity(0, sizeof(one), &one) == 0 && get_num_threads() == 1;
  }));
#endif
  EXPECT_TRUE(child_succeeds(
      [] { return setenv("ANYBIT_NUM_THREADS", "7", 1) == 0 && get_num_threads() == 7; }));
  EXPECT_THAT([] { set_num_threads(-1); }, fails_with<InvalidArgument>("threads is -1"));
}

TEST(Parallel, ReadsTheTightestCgroupQuota) {
  const TemporaryFolder v2;
  v2.write("proc/self/cgroup", "0::/outer/inner\n");
  v2.write("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(host::cgroup_limits(v2.path()).cpus, std::nullopt);
  v2.write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  v2.write("sys/fs/cgroup/outer/cpu.max", "150000 100000\n");
  v2.write("sys/fs/cgroup/outer/memory.max", "4096\n");
  EXPECT_EQ(host::cgroup_limits(v2.path()).cpus, 2);
  EXPECT_EQ(host::cgroup_limits(v2.path()).memory, 4096);
  v2.write("sys/fs/cgroup/memory.high", "max\n");
  v2.write("sys/fs/cgroup/outer/memory.high", "2048\n");
  EXPECT_EQ(host::cgroup_limits(v2.path()).memory, 2048);

  const TemporaryFolder v1;
  v1.write("proc/self/cgroup", "4:memory:/hidden\n2:cpu,cpuacct:/hidden\n");
  v1.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  v1.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(host::cgroup_limits(v1.path()).cpus, 1);
}

TEST(Parallel, RunsOnAHostsScheduler) {
  struct OneCall final : Scheduler {
    int jobs = 0;
    int threads() const override { return 9; }
    void run(int /*threads*/, FunctionRef<void(int)> work) override {
      ++jobs;
      work(4);
    }
  } scheduler;
  const SchedulerScope scope(scheduler);
  EXPECT_EQ(get_num_threads(), 9);
  EXPECT_TRUE(covers_once(1000, 1));
  EXPECT_EQ(scheduler.jobs, 1);
}

}  // namespace
}  // namespace anybit
