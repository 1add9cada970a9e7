#pragma once

#include <cstddef>
#include <memory>

#include "anybit/core/tensor.hpp"

namespace anybit {

/// A cache line, and the widest vector.
inline constexpr std::size_t kAlignment = 64;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

/// What becomes of a buffer when it is freed. One whose size will not be asked for again would only
/// take up room in the cache.
enum class WhenFreed : bool { cache, release };

/// Uninitialised memory, aligned to kAlignment and counted by the memory API. Null for 0 bytes.
/// On a device, it is the handle of a buffer.
std::shared_ptr<void> allocate(std::size_t bytes, WhenFreed when_freed = WhenFreed::cache,
                               Device* device = nullptr);
Tensor allocate_tensor(const TensorType& type, WhenFreed when_freed, Device* device);
/// What the memory limit leaves there. Null is the host.
std::size_t room_on(const Device* device);

/// Also of those that are added later.
void set_wired_limit_of_devices(std::size_t limit);

}  // namespace anybit
