#include "memory.hpp"

#include <algorithm>

namespace emulator {

std::uint64_t GlobalMemory::allocate(std::size_t bytes, std::size_t capacity) {
  if (bytes > capacity - std::min(used_, capacity)) return 0;
  used_ += bytes;
  buffers_.push_back(std::make_unique<Buffer>(Buffer{std::vector(bytes, kPoison)}));
  return (buffers_.size() - 1) << kOffsetBits;
}

void GlobalMemory::free(std::uint64_t address) {
  if (address % (std::uint64_t{1} << kOffsetBits) != 0)
    throw Fault("that is not the start of a buffer");
  used_ -= buffer_of(address).bytes.size();
  buffers_[address >> kOffsetBits].reset();
}

void GlobalMemory::refuse_buffer(std::uint64_t number) const {
  throw Fault(number != 0 && number < buffers_.size() ? "the buffer has been freed"
                                                      : "the address is in no buffer");
}

void GlobalMemory::refuse_range(std::size_t offset, std::size_t size, std::size_t all) {
  throw Fault(std::to_string(size) + " bytes at " + std::to_string(offset) +
              " are out of bounds, which end at " + std::to_string(all));
}

void SharedMemory::reset(std::size_t bytes) {
  bytes_.assign(bytes, kPoison);
  writes_.assign(bytes / 2 + 1, 0);
  reads_.assign(bytes / 2 + 1, 0);
  warp_barrier_times_.fill(0);
  time_ = barrier_time_ = 1;
}

std::uint8_t* SharedMemory::at(std::uint64_t address, std::size_t size, Use use, unsigned thread) {
  if (address > bytes_.size() || size > bytes_.size() - address)
    GlobalMemory::refuse_range(address, size, bytes_.size());
  const Stamp now = time_ << kThreadBits | thread;
  const auto is_unordered = [&](Stamp stamp) {
    if (stamp >> kThreadBits < barrier_time_) return false;
    const unsigned other = stamp % (1 << kThreadBits);
    return stamp == kBeingCopied ||
           (other != thread && (other / kLanes != thread / kLanes ||
                                stamp >> kThreadBits >= warp_barrier_times_[thread / kLanes]));
  };
  const auto refuse = [](Stamp stamp, const char* did) {
    if (stamp == kBeingCopied) throw Fault("a copy to this shared memory has not been waited for");
    throw Fault("a race in shared memory: thread " + std::to_string(stamp % (1 << kThreadBits)) +
                did + " it, with no barrier since");
  };
  for (std::size_t i = address / 2; i < (address + size + 1) / 2; ++i) {
    if (use != Use::end_copy && is_unordered(writes_[i])) refuse(writes_[i], " wrote");
    // Of several readers one is kept: the first, whose warp has run on to a barrier by now.
    const bool has_other_reader = is_unordered(reads_[i]);
    if (use == Use::read) {
      if (!has_other_reader) reads_[i] = now;
      continue;
    }
    if (has_other_reader) refuse(reads_[i], " read");
    if (use != Use::atomic) writes_[i] = use == Use::start_copy ? kBeingCopied : now;
  }
  return bytes_.data() + address;
}

}  // namespace emulator
