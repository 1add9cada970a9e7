// What the operating system grants this process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>

namespace anybit::host {

struct CgroupLimits {
  std::optional<int> cpus;  ///< The quota, rounded up.
  std::optional<std::size_t> memory;
};

/// The tightest limits of this process's cgroup (v1 or v2) and its ancestors. `root` is where
/// /proc and /sys are looked for.
CgroupLimits cgroup_limits(const std::filesystem::path& root = "/");

/// The CPUs in the affinity mask, or the cgroup quota if that is lower.
int usable_cpus();
/// The RAM, or the cgroup limit if that is lower.
std::size_t usable_memory();
std::size_t page_size();

}  // namespace anybit::host
