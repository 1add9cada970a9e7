// The caching allocator behind owning tensors, and the part of the memory API that steers it.
#include "core/allocator.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <map>
#include <utility>

#include "anybit/core/memory.hpp"
#include "anybit/core/tensor.hpp"
#include "core/host.hpp"
#include "core/process_wide.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

// From this size on, buffers are mapped one by one, so that freeing really shrinks the process.
constexpr std::size_t kMapFrom = std::size_t{32} << 10;

struct Buffer {
  void* data;
  std::size_t size;
};

/// The buffers of the host, or of one device.
struct Pool {
  std::unique_ptr<Device> device;
  std::size_t memory_limit;
  std::size_t cache_limit;
  MemoryFigures held;
  std::multimap<std::size_t, void*> cache;

  void* take_from_system(std::size_t size) const {
    if (device) return device->allocate(size);
    if (size < kMapFrom) return std::aligned_alloc(kAlignment, size);
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
    constexpr std::size_t kHugePage = std::size_t{2} << 20;
    if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
#endif
    return data;
  }

  void give_to_system(Buffer buffer) const noexcept {
    if (device) {
      device->free(buffer.data);
    } else if (buffer.size < kMapFrom) {
      std::free(buffer.data);
    } else {
      munmap(buffer.data, buffer.size);
    }
  }

  /// How much more may be active.
  std::size_t room() const { return memory_limit - std::min(held.active, memory_limit); }

  void shrink_cache_to(std::size_t bytes) {
    while (held.cached > bytes) {
      const auto largest = std::prev(cache.end());
      give_to_system({largest->second, largest->first});
      held.cached -= largest->first;
      cache.erase(largest);
    }
  }

  void enforce_limits() { shrink_cache_to(std::min(cache_limit, room())); }

  Buffer take(std::size_t bytes) {
    const std::size_t size = round_up(bytes, bytes < kMapFrom ? kAlignment : host::page_size());
    const auto fit = cache.lower_bound(size);
    Buffer buffer{};
    if (fit != cache.end() && fit->first <= size + size / 8) {
      buffer = {fit->second, fit->first};
      held.cached -= buffer.size;
      cache.erase(fit);
    } else {
      buffer = {take_fresh(size), size};
    }
    held.active += buffer.size;
    held.peak = std::max(held.peak, held.active);
    return buffer;
  }

  void* take_fresh(std::size_t size) {
    if (size + held.cached > room()) shrink_cache_to(0);
    const auto where = [&] { return device ? concat(" on ", device->tag()) : ""; };
    if (size > room()) {
      throw OutOfMemory(concat("out of memory", where(), ": ", size, " bytes on top of the ",
                               held.active, " in use would pass the memory limit of ",
                               memory_limit));
    }
    if (device && size > device->largest_buffer()) {
      throw OutOfMemory(concat("out of memory", where(), ": ", size,
                               " bytes are more than its largest buffer, of ",
                               device->largest_buffer()));
    }
    if (void* data = take_from_system(size)) return data;
    shrink_cache_to(0);
    if (void* data = take_from_system(size)) return data;
    throw OutOfMemory(concat("out of memory", where(), ": the system refused ", size, " bytes"));
  }

  void give_back(Buffer buffer, WhenFreed when_freed) noexcept {
    held.active -= buffer.size;
    if (when_freed == WhenFreed::release || buffer.size > std::min(cache_limit, room())) {
      return give_to_system(buffer);
    }
    // The newest buffer is the likeliest to be asked for again, so older ones make way.
    shrink_cache_to(std::min(cache_limit, room()) - buffer.size);
    try {
      cache.emplace(buffer.size, buffer.data);
      held.cached += buffer.size;
    } catch (const std::bad_alloc&) {
      give_to_system(buffer);
    }
  }

  MemoryFigures figures() const {
    const MemoryFigures own = device ? device->own_memory() : MemoryFigures();
    return {held.active + own.active, held.cached + own.cached, held.peak + own.peak};
  }

  void pass_on(MemoryRequest request, std::size_t limit = 0) const {
    if (device) device->control_memory(request, limit);
  }
};

struct Heap {
  std::size_t default_limit = host::usable_memory();
  /// The host's comes first.
  std::list<Pool> pools;
  /// For the devices that come later.
  std::size_t wired_limit = 0;

  Heap() { pools.push_back({nullptr, default_limit, std::size_t{256} << 20}); }

  Pool& pool_of(const Device* device) {
    for (Pool& pool : pools) {
      if (pool.device.get() == device) return pool;
    }
    throw InvalidArgument(concat("the device '", device->tag(), "' was not given to add_device"));
  }

  /// Until a limit is chosen, each device may be filled.
  std::size_t limit_for(const Device* device, std::size_t limit) const {
    return device != nullptr && limit == default_limit ? device->capacity() : limit;
  }
};

using LockedHeap = ProcessWide<Heap>;

std::size_t total(std::size_t MemoryFigures::* which) {
  const LockedHeap heap;
  std::size_t sum = 0;
  for (const Pool& pool : heap->pools) sum += pool.figures().*which;
  return sum;
}

}  // namespace

Device& add_device(std::unique_ptr<Device> device) {
  if (!device) throw InvalidArgument("add_device: the device is null");
  const LockedHeap heap;
  const Pool& host = heap->pools.front();
  const std::size_t limit = heap->limit_for(device.get(), host.memory_limit);
  heap->pools.push_back({std::move(device), limit, host.cache_limit});
  heap->pools.back().pass_on(MemoryRequest::cache_limit, host.cache_limit);
  if (heap->wired_limit != 0)
    heap->pools.back().pass_on(MemoryRequest::wired_limit, heap->wired_limit);
  return *heap->pools.back().device;
}

std::shared_ptr<void> allocate(std::size_t bytes, WhenFreed when_freed, Device* device) {
  if (bytes == 0) return nullptr;
  const Buffer buffer = LockedHeap()->pool_of(device).take(bytes);
  return {buffer.data, [=](void*) { LockedHeap()->pool_of(device).give_back(buffer, when_freed); }};
}

std::size_t room_on(const Device* device) { return LockedHeap()->pool_of(device).room(); }

void set_wired_limit_of_devices(std::size_t limit) {
  const LockedHeap heap;
  heap->wired_limit = limit;
  for (const Pool& pool : heap->pools) pool.pass_on(MemoryRequest::wired_limit, limit);
}

std::size_t get_active_memory() { return total(&MemoryFigures::active); }
std::size_t get_cache_memory() { return total(&MemoryFigures::cached); }
std::size_t get_peak_memory() { return total(&MemoryFigures::peak); }
std::size_t get_memory_limit() { return LockedHeap()->pools.front().memory_limit; }

std::vector<DeviceMemory> get_memory_by_device() {
  const LockedHeap heap;
  std::vector<DeviceMemory> result;
  for (const Pool& pool : heap->pools) {
    result.push_back({std::string(pool.device ? pool.device->tag() : kHostOwner), pool.figures(),
                      pool.memory_limit});
  }
  return result;
}

std::size_t set_memory_limit(std::size_t limit) {
  const LockedHeap heap;
  const std::size_t previous = heap->pools.front().memory_limit;
  for (Pool& pool : heap->pools) {
    pool.memory_limit = heap->limit_for(pool.device.get(), limit);
    pool.enforce_limits();
  }
  return previous;
}

std::size_t set_cache_limit(std::size_t limit) {
  const LockedHeap heap;
  const std::size_t previous = heap->pools.front().cache_limit;
  for (Pool& pool : heap->pools) {
    pool.cache_limit = limit;
    pool.enforce_limits();
    pool.pass_on(MemoryRequest::cache_limit, limit);
  }
  return previous;
}

void clear_cache() {
  const LockedHeap heap;
  for (Pool& pool : heap->pools) {
    pool.shrink_cache_to(0);
    pool.pass_on(MemoryRequest::clear_cache);
  }
}

void reset_peak_memory() {
  const LockedHeap heap;
  for (Pool& pool : heap->pools) {
    pool.held.peak = pool.held.active;
    pool.pass_on(MemoryRequest::reset_peak);
  }
}

}  // namespace anybit
