#include "core/host.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <map>
#include <numeric>
#include <string>
#include <thread>

#include "anybit/core/shape.hpp"
#include "core/text.hpp"

namespace anybit::host {
namespace {

namespace fs = std::filesystem;

/// The first two numbers of a file. "max", -1 and a missing file all give no positive number.
std::array<std::int64_t, 2> read_numbers(const fs::path& file) {
  std::array<std::int64_t, 2> numbers{};
  std::ifstream(file) >> numbers[0] >> numbers[1];
  return numbers;
}

void tighten(CgroupLimits& limits, const fs::path& folder) {
  auto [quota, period] = read_numbers(folder / "cpu.max");
  if (quota <= 0) {
    quota = read_numbers(folder / "cpu.cfs_quota_us")[0];
    period = read_numbers(folder / "cpu.cfs_period_us")[0];
  }
  if (quota > 0 && period > 0) {
    const std::int64_t so_far = limits.cpus.value_or(std::numeric_limits<int>::max());
    limits.cpus = static_cast<int>(std::min(so_far, ceil_div(quota, period)));
  }
  // Past memory.high a process is not killed, but slowed to a crawl.
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (const std::int64_t bytes = read_numbers(folder / name)[0]; bytes > 0) {
      limits.memory = std::min(limits.memory.value_or(SIZE_MAX), static_cast<std::size_t>(bytes));
    }
  }
}

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
#ifdef __linux__
  if (cpu_set_t mask; sched_getaffinity(0, sizeof(mask), &mask) == 0) {
    for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) cpus.push_back(static_cast<int>(cpu));
    }
    return cpus;
  }
#endif
  cpus.resize(std::max(1U, std::thread::hardware_concurrency()));
  std::iota(cpus.begin(), cpus.end(), 0);
  return cpus;
}

/// A file such as "0-3,8". A missing one has none.
std::vector<int> read_list(const fs::path& file) {
  std::vector<int> numbers;
  std::ifstream in(file);
  for (int first = 0; in >> first; in.ignore()) {
    int last = first;
    if (in.peek() == '-') in.ignore() >> last;
    while (first <= last) numbers.push_back(first++);
  }
  return numbers;
}

const CgroupLimits& own_limits() {
  static const CgroupLimits limits = cgroup_limits();
  return limits;
}

}  // namespace

CgroupLimits cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  std::ifstream table(root / "proc/self/cgroup");
  // A line is `id:controllers:path`; v2 has no controllers. Inside a container the mount may show
  // only the innermost group, so every level from the mount point down is tried.
  for (std::string id, controllers, path; std::getline(table, id, ':') &&
                                          std::getline(table, controllers, ':') &&
                                          std::getline(table, path);) {
    fs::path folder = root / "sys/fs/cgroup" / controllers;
    tighten(limits, folder);
    for (const fs::path& part : fs::path(path).relative_path()) tighten(limits, folder /= part);
  }
  return limits;
}

std::vector<Core> cores_of(std::span<const int> cpus, const fs::path& root) {
  const fs::path system = root / "sys/devices/system";
  std::map<int, int> node_of;
  for (const int node : read_list(system / "node/online")) {
    for (const int cpu : read_list(system / concat("node/node", node, "/cpulist")))
      node_of[cpu] = node;
  }
  // Intel lists its efficiency cores. Arm gives each a capacity, which is 1024 for the fastest.
  const std::vector<int> atoms = read_list(root / "sys/devices/cpu_atom/cpus");
  std::map<std::tuple<bool, int, int>, Core> by_rank;
  for (const int cpu : cpus) {
    const fs::path folder = system / concat("cpu/cpu", cpu);
    const std::vector<int> siblings = read_list(folder / "topology/thread_siblings_list");
    const std::int64_t capacity = read_numbers(folder / "cpu_capacity")[0];
    const bool is_slow = std::ranges::count(atoms, cpu) != 0 || (capacity > 0 && capacity < 700);
    const std::tuple rank{is_slow, node_of[cpu], siblings.empty() ? cpu : siblings.front()};
    by_rank.try_emplace(rank, Core{is_slow, node_of[cpu]}).first->second.cpus.push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(by_rank.size());
  for (const auto& [rank, core] : by_rank) cores.push_back(core);
  return cores;
}

std::vector<Core> usable_cores() { return cores_of(allowed_cpus()); }

int threads_for(std::span<const Core> cores) {
  std::size_t cpus = 0;
  for (const Core& core : cores) cpus += core.cpus.size();
  return static_cast<int>(std::max(cores.size(), std::min<std::size_t>(cpus, 4)));
}

int useful_threads() {
  const int threads = threads_for(usable_cores());
  return std::min(threads, own_limits().cpus.value_or(threads));
}

std::vector<int> cpus_for(int index, int threads, std::span<const Core> cores) {
  const Core& own = cores[static_cast<std::size_t>(index) % cores.size()];
  const auto is_alike = [&](const Core& core) {
    return core.is_slow == own.is_slow && core.numa_node == own.numa_node;
  };
  std::vector<int> cpus;
  if (threads < std::ssize(cores) || std::ranges::all_of(cores, is_alike)) return cpus;
  for (const Core& core : cores) {
    if (is_alike(core)) cpus.insert(cpus.end(), core.cpus.begin(), core.cpus.end());
  }
  return cpus;
}

void keep_thread_on([[maybe_unused]] std::span<const int> cpus) {
#ifdef __linux__
  cpu_set_t mask{};
  for (const int cpu : cpus) CPU_SET(static_cast<std::size_t>(cpu), &mask);
  if (!cpus.empty()) sched_setaffinity(0, sizeof(mask), &mask);
#endif
}

std::size_t usable_memory() {
  const std::size_t ram = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * page_size();
  return std::min(ram, own_limits().memory.value_or(ram));
}

std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

bool has_gpu() {
#ifdef __APPLE__
  return true;
#else
  // NVIDIA's, AMD's, any maker's for rendering, and that of Windows' Linux subsystem.
  constexpr std::array kFiles{"/dev/nvidiactl", "/dev/kfd", "/dev/dri/renderD128", "/dev/dxg"};
  return std::ranges::any_of(kFiles, [](const char* file) { return access(file, F_OK) == 0; });
#endif
}

}  // namespace anybit::host
