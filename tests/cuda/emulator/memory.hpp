// The card's memory, and a block's shared memory. All of it starts as bytes of 0xFF, which are NaN
// in every float type, and every access is checked.
#pragma once

#include <memory>
#include <span>

#include "program.hpp"

namespace emulator {

inline constexpr std::uint8_t kPoison = 0xFF;

/// Its addresses mean nothing to the host, and none is ever used twice.
class GlobalMemory {
 public:
  struct Buffer {
    std::vector<std::uint8_t> bytes;
    /// The number of the last launch that wrote to it.
    std::uint64_t written_by = 0;
  };

  /// 0 if it would then hold more than `capacity`.
  std::uint64_t allocate(std::size_t bytes, std::size_t capacity);
  void free(std::uint64_t address);
  std::size_t used() const { return used_; }

  Buffer& buffer_of(std::uint64_t address) {
    const std::uint64_t number = address >> kOffsetBits;
    if (number >= buffers_.size() || !buffers_[number]) refuse_buffer(number);
    return *buffers_[number];
  }
  std::uint8_t* at(std::uint64_t address, std::size_t size) {
    std::vector<std::uint8_t>& bytes = buffer_of(address).bytes;
    const std::size_t offset = address & ((std::uint64_t{1} << kOffsetBits) - 1);
    if (offset + size > bytes.size()) refuse_range(offset, size, bytes.size());
    return bytes.data() + offset;
  }

  [[noreturn]] static void refuse_range(std::size_t offset, std::size_t size, std::size_t all);

 private:
  static constexpr int kOffsetBits = 36;
  [[noreturn]] void refuse_buffer(std::uint64_t number) const;

  /// Null is no buffer.
  std::vector<std::unique_ptr<Buffer>> buffers_{1};
  std::size_t used_ = 0;
};

/// It finds races: of two threads' accesses to the same two bytes, with a write among them, one has
/// to come before a barrier of their block or their warp, and the other after it.
class SharedMemory {
 public:
  /// `start_copy` reserves the bytes of a late copy, which nobody may touch until `end_copy`.
  enum class Use : std::uint8_t { read, write, atomic, start_copy, end_copy };

  void reset(std::size_t bytes);
  std::uint8_t* at(std::uint64_t address, std::size_t size, Use use, unsigned thread);
  void pass_barrier() { barrier_time_ = ++time_; }
  void pass_warp_barrier(unsigned warp) { warp_barrier_times_.at(warp) = ++time_; }

 private:
  /// When, and in its low bits by which thread.
  using Stamp = std::uint32_t;
  static constexpr int kThreadBits = 10;
  static constexpr Stamp kBeingCopied = ~Stamp{0};

  std::vector<std::uint8_t> bytes_;
  std::vector<Stamp> writes_, reads_;
  std::uint32_t time_ = 0, barrier_time_ = 0;
  std::array<std::uint32_t, 32> warp_barrier_times_{};
};

}  // namespace emulator
