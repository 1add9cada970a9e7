#include "core/host.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <string>
#include <thread>

#include "anybit/core/shape.hpp"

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

int affinity_cpus() {
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
#endif
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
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

int usable_cpus() {
  const int allowed = affinity_cpus();
  return std::min(allowed, own_limits().cpus.value_or(allowed));
}

std::size_t usable_memory() {
  const std::size_t ram = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * page_size();
  return std::min(ram, own_limits().memory.value_or(ram));
}

std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace anybit::host
