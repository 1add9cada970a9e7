// What the operating system grants this process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

namespace anybit::host {

struct CgroupLimits {
  std::optional<int> cpus;  ///< The quota, rounded up.
  std::optional<std::size_t> memory;
};

/// The tightest limits of this process's cgroup (v1 or v2) and its ancestors. `root` is where
/// /proc and /sys are looked for.
CgroupLimits cgroup_limits(const std::filesystem::path& root = "/");

struct Core {
  /// An efficiency core, on a CPU that also has faster ones.
  bool is_slow = false;
  int numa_node = 0;
  /// Its hyperthreads.
  std::vector<int> cpus;
};

/// The cores that these CPUs are on: the fast ones first, and then node by node.
std::vector<Core> cores_of(std::span<const int> cpus, const std::filesystem::path& root = "/");
/// Those of the affinity mask.
std::vector<Core> usable_cores();

/// One for each core, since a second hyperthread adds no arithmetic units. But up to four, every
/// CPU counts: on so small a machine it adds loads in flight.
int threads_for(std::span<const Core> cores);
/// The same for the usable cores, or the cgroup quota if that is lower.
int useful_threads();

/// Where worker `index` of `threads` should stay: on the cores of one kind and one NUMA node, so
/// that the weights it packed remain near. None unless cores differ and the threads take them all,
/// for processes that share a machine would all pick its first node.
std::vector<int> cpus_for(int index, int threads, std::span<const Core> cores);
/// For the calling thread. It does nothing for no CPUs, or if the system refuses.
void keep_thread_on(std::span<const int> cpus);

/// The RAM, or the cgroup limit if that is lower.
std::size_t usable_memory();
std::size_t page_size();

/// Whether the system has a GPU's device files. It loads no driver.
bool has_gpu();

}  // namespace anybit::host
