#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#pragma GCC visibility push(default)
namespace anybit {

/// A place within a buffer that a device allocated.
struct DeviceAddress {
  void* buffer = nullptr;
  std::size_t offset = 0;
};

struct MemoryFigures {
  std::size_t active = 0;
  std::size_t cached = 0;
  std::size_t peak = 0;
};

/// What the memory API passes on to a device, for the memory that it manages by itself.
enum class MemoryRequest : std::uint8_t { clear_cache, reset_peak, cache_limit, wired_limit };

/// Memory that the host does not address. Work on a device happens in the order in which it was
/// asked for, so a buffer may be freed or reused while kernels that use it are still queued.
///
/// Implementations are thread-safe, and do not allocate tensors. Users do not call them, but go
/// through `Tensor`, which counts.
class Device {
 public:
  virtual ~Device() = default;

  /// The owner tag of its tensors.
  virtual std::string_view tag() const = 0;
  /// Its default memory limit.
  virtual std::size_t capacity() const = 0;
  virtual std::size_t largest_buffer() const { return SIZE_MAX; }

  /// Null if there is no room.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void free(void* buffer) noexcept = 0;
  /// These two are done with the host's memory when they return.
  virtual void upload(std::span<const std::byte> from, DeviceAddress to) = 0;
  virtual void download(DeviceAddress from, std::span<std::byte> to) = 0;
  virtual void copy(DeviceAddress from, DeviceAddress to, std::size_t bytes) = 0;

  /// What it holds beyond the buffers from `allocate`, such as packed weights or a library's cache.
  virtual MemoryFigures own_memory() { return {}; }
  virtual void control_memory(MemoryRequest /*request*/, std::size_t /*limit*/) {}
};

/// Makes a device known to the memory API, and keeps it until the process ends.
Device& add_device(std::unique_ptr<Device> device);

}  // namespace anybit
#pragma GCC visibility pop
