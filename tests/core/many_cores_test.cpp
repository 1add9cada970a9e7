// What many cores need, as counts. No speed is claimed.
#include <latch>
#include <map>
#include <set>
#include <thread>

#include "core/host.hpp"
#include "core/teamwork.hpp"
#include "core/text.hpp"
#include "testing.hpp"

namespace anybit {
namespace {

/// Counts the accesses that would move a cache line between cores: a write to a line that another
/// thread has, and a read of one that this thread does not.
struct CountedMemory {
  static inline std::mutex mutex;
  static inline std::map<std::uintptr_t, std::set<std::thread::id>> holders;
  static inline int shared_writes = 0;
  static inline int misses = 0;

  static void touch(const std::int64_t& word, bool writes) {
    const std::lock_guard lock(mutex);
    std::set<std::thread::id>& line = holders[reinterpret_cast<std::uintptr_t>(&word) / 64];
    const bool is_new = line.insert(std::this_thread::get_id()).second;
    (writes ? shared_writes : misses) += (writes ? line.size() > 1 : is_new) ? 1 : 0;
    if (writes) line = {std::this_thread::get_id()};
  }
  static std::int64_t load(const std::int64_t& word, atomics::Order order) {
    touch(word, false);
    return SharedMemory::load(word, order);
  }
  static void store(std::int64_t& word, std::int64_t value, atomics::Order order) {
    touch(word, true);
    SharedMemory::store(word, value, order);
  }
  static std::int64_t add(std::int64_t& word, std::int64_t value) {
    touch(word, true);
    return SharedMemory::add(word, value);
  }
  static std::int64_t replace(std::int64_t& word, std::int64_t expected, std::int64_t value) {
    touch(word, true);
    return SharedMemory::replace(word, expected, value);
  }
};

TEST(ManyCores, AJobMovesAFewCacheLinesForEachThread) {
  constexpr int kThreads = 64;
  const auto gate = std::make_unique<Gate<CountedMemory>>();
  std::latch everyone(kThreads);
  std::atomic<std::int64_t> done = 0;
  const auto body = [&](std::int64_t begin, std::int64_t end) {
    if (begin % 2 == 0) everyone.arrive_and_wait();  // So that each takes part.
    done += end - begin;
  };
  Job<CountedMemory> job(std::int64_t{2} * kThreads, 1, kThreads, body);
  gate->open(kThreads);
  std::vector<std::thread> workers;
  for (int i = 1; i < kThreads; ++i)
    workers.emplace_back([&, i] { gate->join(gate->notice(), i, [&] { job.work(i); }); });
  job.work(0);
  gate->close();
  for (int i = 1; i < kThreads; ++i) {
    while (gate->is_inside(i)) std::this_thread::yield();
  }
  EXPECT_EQ(done, 2 * kThreads);
  for (std::thread& worker : workers) worker.join();
  // If each thread looked at each share, that alone would be 64 misses for each.
  EXPECT_LE(CountedMemory::shared_writes, 5 * kThreads);
  EXPECT_LE(CountedMemory::misses, 12 * kThreads);
}

TEST(ManyCores, OneThreadFinishesAJobOfManyShares) {
  std::int64_t done = 0;
  const auto body = [&](std::int64_t begin, std::int64_t end) { done += end - begin; };
  Job<>(1000, 1, 300, body).work(17);
  EXPECT_EQ(done, 1000);
}

/// The narrowest layer of SmolLM2-135M has three panels with AVX-512.
TEST(ManyCores, SmallLayersHaveATaskForEachOf64Threads) {
  if (!has_simd()) GTEST_SKIP() << "the reference has one thread";
  const auto threads_used = [](const ops::Op& op, const std::vector<Tensor>& inputs) {
    const ForkJoins fork_joins(64);
    only_cpu("").run(op, inputs);
    return fork_joins.most_threads;
  };
  for (const auto& [rows, width] : {std::pair{256, 192}, {32, 576}, {16, 1536}, {1, 4096}}) {
    const Quantized4Bit w = quantize_4bit(random_floats({width, 576}, 1));
    EXPECT_EQ(threads_used(product_of(w, Precision::fastest),
                           {random_floats({rows, 576}, 2), {}, w.packed, w.absmax}),
              64)
        << rows << " rows of " << width;
  }
  const Tensor kv = random_floats({4, 32}, 3);
  EXPECT_EQ(
      threads_used(ops::PagedAttention{}, one_sequence(random_floats({4, 96}, 4), kv, kv,
                                                       random_floats({256, 2, 16, 32}, 5),
                                                       random_floats({256, 2, 32, 16}, 6), 8100)),
      64);
}

TEST(ManyCores, TheSamplerUsesThemAndPicksTheSameTokens) {
  const Tensor logits = random_floats({150000}, 1);
  for (const llm::SamplingOptions& options :
       {llm::SamplingOptions{0.3F}, {1, 40}, {0.2F, 0, 0.9F}}) {
    const auto draw = [&] {
      llm::Sampler sampler(options);
      std::vector<std::int32_t> tokens(3);
      for (std::int32_t& token : tokens) token = sampler.sample(logits.span<float>());
      return tokens;
    };
    const ScopedThreads one(1);
    const std::vector<std::int32_t> alone = draw();
    const ForkJoins fork_joins(64);
    EXPECT_EQ(draw(), alone);
    EXPECT_EQ(fork_joins.most_threads, 64);
  }
}

/// Two sockets of three cores each, numbered as Linux does: CPU 6 is the hyperthread of CPU 0.
TEST(ManyCores, WorkersStayOnTheirNodeAndHyperthreadsCountOnce) {
  const TemporaryFolder root;
  root.write("sys/devices/system/node/online", "0-1\n");
  root.write("sys/devices/system/node/node0/cpulist", "0,2,4,6,8,10\n");
  root.write("sys/devices/system/node/node1/cpulist", "1,3,5,7,9,11\n");
  std::vector<int> cpus;
  for (int cpu = 0; cpu < 12; cpus.push_back(cpu++)) {
    root.write(concat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"),
               concat(cpu % 6, ",", cpu % 6 + 6, "\n"));
  }
  const std::vector<host::Core> cores = host::cores_of(cpus, root.path());
  EXPECT_EQ(host::threads_for(cores), 6);
  EXPECT_THAT(host::cpus_for(2, 6, cores), ElementsAre(0, 6, 2, 8, 4, 10));
  EXPECT_THAT(host::cpus_for(3, 6, cores), ElementsAre(1, 7, 3, 9, 5, 11));
  EXPECT_THAT(host::cpus_for(2, 3, cores), IsEmpty());
  EXPECT_EQ(host::threads_for(host::cores_of(std::array{0, 6}, root.path())), 2);
}

TEST(ManyCores, EfficiencyCoresComeLast) {
  const std::array cpus{0, 1, 2, 3};
  const TemporaryFolder intel;
  intel.write("sys/devices/cpu_atom/cpus", "0-1\n");
  const TemporaryFolder arm;
  for (const int cpu : cpus)
    arm.write(concat("sys/devices/system/cpu/cpu", cpu, "/cpu_capacity"),
              cpu < 2 ? "446\n" : "1024\n");
  for (const TemporaryFolder* root : {&intel, &arm}) {
    const std::vector<host::Core> cores = host::cores_of(cpus, root->path());
    EXPECT_THAT(host::cpus_for(1, 4, cores), ElementsAre(2, 3));
    EXPECT_THAT(host::cpus_for(2, 4, cores), ElementsAre(0, 1));
  }
  const TemporaryFolder silent;
  EXPECT_THAT(host::cpus_for(1, 4, host::cores_of(cpus, silent.path())), IsEmpty());
}

}  // namespace
}  // namespace anybit
