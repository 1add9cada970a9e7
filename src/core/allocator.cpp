// The caching allocator behind owning tensors, and the part of the memory API that steers it.
#include "core/allocator.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "anybit/core/memory.hpp"
#include "core/host.hpp"
#include "core/process_wide.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

// From this size on, buffers are mapped one by one, so that freeing really shrinks the process.
constexpr std::size_t kMapFrom = std::size_t{32} << 10;
constexpr std::size_t kHugePage = std::size_t{2} << 20;

struct Buffer {
  void* data;
  std::size_t size;
};

void* take_from_system(std::size_t size) {
  if (size < kMapFrom) return std::aligned_alloc(kAlignment, size);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
#endif
  return data;
}

void give_to_system(Buffer buffer) {
  if (buffer.size < kMapFrom) {
    std::free(buffer.data);
  } else {
    munmap(buffer.data, buffer.size);
  }
}

struct Heap {
  std::size_t active = 0;
  std::size_t cached = 0;
  std::size_t peak = 0;
  std::size_t memory_limit = host::usable_memory();
  std::size_t cache_limit = std::size_t{256} << 20;
  std::multimap<std::size_t, void*> cache;

  /// How much more may be active.
  std::size_t room() const { return memory_limit - std::min(active, memory_limit); }

  void shrink_cache_to(std::size_t bytes) {
    while (cached > bytes) {
      const auto largest = std::prev(cache.end());
      give_to_system({largest->second, largest->first});
      cached -= largest->first;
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
      cached -= buffer.size;
      cache.erase(fit);
    } else {
      buffer = {take_fresh(size), size};
    }
    active += buffer.size;
    peak = std::max(peak, active);
    return buffer;
  }

  void* take_fresh(std::size_t size) {
    if (size + cached > room()) shrink_cache_to(0);
    if (size > room()) {
      throw OutOfMemory(concat("out of memory: ", size, " bytes on top of the ", active,
                               " in use would pass the memory limit of ", memory_limit));
    }
    if (void* data = take_from_system(size)) return data;
    shrink_cache_to(0);
    if (void* data = take_from_system(size)) return data;
    throw OutOfMemory(concat("out of memory: the system refused ", size, " bytes"));
  }

  void give_back(Buffer buffer, WhenFreed when_freed) noexcept {
    active -= buffer.size;
    if (when_freed == WhenFreed::release || buffer.size > std::min(cache_limit, room())) {
      return give_to_system(buffer);
    }
    // The newest buffer is the likeliest to be asked for again, so older ones make way.
    shrink_cache_to(std::min(cache_limit, room()) - buffer.size);
    try {
      cache.emplace(buffer.size, buffer.data);
      cached += buffer.size;
    } catch (const std::bad_alloc&) {
      give_to_system(buffer);
    }
  }
};

using LockedHeap = ProcessWide<Heap>;

std::size_t set_limit(std::size_t Heap::* which, std::size_t limit) {
  const LockedHeap heap;
  const std::size_t previous = std::exchange((*heap).*which, limit);
  heap->enforce_limits();
  return previous;
}

}  // namespace

std::shared_ptr<void> allocate(std::size_t bytes, WhenFreed when_freed) {
  if (bytes == 0) return nullptr;
  const Buffer buffer = LockedHeap()->take(bytes);
  return {buffer.data, [=](void*) { LockedHeap()->give_back(buffer, when_freed); }};
}

std::size_t get_active_memory() { return LockedHeap()->active; }
std::size_t get_cache_memory() { return LockedHeap()->cached; }
std::size_t get_peak_memory() { return LockedHeap()->peak; }
std::size_t get_memory_limit() { return LockedHeap()->memory_limit; }
std::size_t set_memory_limit(std::size_t limit) { return set_limit(&Heap::memory_limit, limit); }
std::size_t set_cache_limit(std::size_t limit) { return set_limit(&Heap::cache_limit, limit); }
void clear_cache() { LockedHeap()->shrink_cache_to(0); }

void reset_peak_memory() {
  const LockedHeap heap;
  heap->peak = heap->active;
}

}  // namespace anybit
