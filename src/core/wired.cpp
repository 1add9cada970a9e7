// Locks weights in RAM, oldest first, up to the wired limit.
#include "core/wired.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <utility>

#include "anybit/core/memory.hpp"
#include "core/allocator.hpp"
#include "core/host.hpp"
#include "core/process_wide.hpp"

namespace anybit {
namespace {

/// Only the whole pages inside a tensor: locks do not nest, so a page that is shared with a
/// neighbour could be unlocked behind the neighbour's back.
struct Region {
  std::byte* start;
  std::size_t size;
  std::size_t locked = 0;
};

struct Weights {
  std::list<Region> regions;
  std::size_t limit = 0;
  std::size_t locked = 0;

  void lock_more(Region& region) {
    const std::size_t page = host::page_size();
    // The system's own limit is only learnt by being refused, so the step halves until it fits.
    for (std::size_t step = region.size; step >= page;) {
      step = std::min({step, region.size - region.locked, limit - locked}) / page * page;
      if (step != 0 && mlock(region.start + region.locked, step) == 0) {
        region.locked += step;
        locked += step;
      } else {
        step /= 2;
      }
    }
  }

  void unlock(Region& region, std::size_t bytes) {
    if (bytes == 0) return;
    region.locked -= bytes;
    locked -= bytes;
    munlock(region.start + region.locked, bytes);
  }

  void follow_limit() {
    for (auto region = regions.rbegin(); locked > limit; ++region) {
      unlock(*region, std::min(region->locked, round_up(locked - limit, host::page_size())));
    }
    for (Region& region : regions) lock_more(region);
  }

  /// A child process inherits no locks.
  void after_fork() {
    for (Region& region : regions) region.locked = 0;
    locked = 0;
  }
};

using LockedWeights = ProcessWide<Weights>;

class Registration {
 public:
  Registration(Tensor tensor, const Region& region) : tensor_(std::move(tensor)) {
    const LockedWeights weights;
    region_ = weights->regions.insert(weights->regions.end(), region);
    weights->lock_more(*region_);
  }

  ~Registration() {
    const LockedWeights weights;
    const std::size_t freed = region_->locked;
    weights->unlock(*region_, freed);
    weights->regions.erase(region_);
    if (freed != 0) weights->follow_limit();
  }

  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

 private:
  Tensor tensor_;
  std::list<Region>::iterator region_;
};

}  // namespace

Tensor as_weights(const Tensor& tensor) {
  const std::size_t page = host::page_size();
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.raw());
  const std::size_t lead = round_up(address, page) - address;
  if (tensor.bytes() < lead + page) return tensor;
  const Region region{tensor.raw() + lead, (tensor.bytes() - lead) / page * page};
  const void* data = tensor.raw();
  return Tensor::borrow(data, tensor.type(), std::make_shared<Registration>(tensor, region));
}

std::size_t set_wired_limit(std::size_t limit) {
  set_wired_limit_of_devices(limit);
  const LockedWeights weights;
  const std::size_t previous = std::exchange(weights->limit, limit);
  weights->follow_limit();
  return previous;
}

std::size_t get_wired_memory() { return LockedWeights()->locked; }

}  // namespace anybit
