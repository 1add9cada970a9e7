// The memory API. All sizes are in bytes, every function is thread-safe, and every setter returns
// the previous value. Figures are sums over the host and all devices; limits apply to each alone.
//
// Memory that anybit borrows is not counted as active and is not subject to the limit. That
// includes mapped checkpoint files: their pages belong to the operating system's page cache, which
// can drop them at will. `get_mapped_memory` reports them.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "anybit/core/device.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// Held by live tensors.
std::size_t get_active_memory();
/// Freed, and kept for reuse.
std::size_t get_cache_memory();
/// The most active memory since the start or the last reset.
std::size_t get_peak_memory();
/// Sets the peak to the memory that is active now.
void reset_peak_memory();
/// Returns the cached buffers to the operating system.
void clear_cache();

/// Active plus cached memory stays within the limit. An allocation that would pass it first drops
/// the cache, and then throws OutOfMemory. The default is the RAM, or the cgroup's limit if lower;
/// while the limit is at that default, a device's is its own size.
std::size_t get_memory_limit();
std::size_t set_memory_limit(std::size_t limit);
/// Freed buffers are cached up to this limit; 0 turns the cache off. The default is 256 MiB.
std::size_t set_cache_limit(std::size_t limit);
/// Locks up to this many bytes of weights in RAM, mapped ones included, as far as the operating
/// system permits. Applies to models loaded before and after the call. The default is 0.
std::size_t set_wired_limit(std::size_t limit);

/// The bytes of weights that really are locked.
std::size_t get_wired_memory();
/// The size of the files that are mapped, resident or not.
std::size_t get_mapped_memory();

struct DeviceMemory {
  /// The tag of its tensors.
  std::string owner;
  MemoryFigures figures;
  std::size_t limit;
};

/// The host, and then each device.
std::vector<DeviceMemory> get_memory_by_device();

struct CopiedBytes {
  std::size_t to_device = 0;
  std::size_t to_host = 0;
};

/// What has crossed between the host and devices since the process began.
CopiedBytes get_copied_bytes();

}  // namespace anybit
#pragma GCC visibility pop
