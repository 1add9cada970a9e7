// How threads join a job and share it out. Each step costs one cache line's journey between cores,
// so the number of steps grows with the threads, and never with their square. Both classes do all
// their atomic operations through `Memory`, where a test can count them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <exception>

#include "anybit/core/atomics.hpp"
#include "anybit/core/function_ref.hpp"
#include "anybit/core/shape.hpp"

namespace anybit {

inline constexpr int kMaxThreads = 1024;

struct SharedMemory {
  using Order = atomics::Order;
  static std::int64_t load(const std::int64_t& word, Order order) {
    return atomics::load(&word, order);
  }
  static void store(std::int64_t& word, std::int64_t value, Order order) {
    atomics::store(&word, value, order);
  }
  /// Both return what was there.
  static std::int64_t add(std::int64_t& word, std::int64_t value) {
    return atomics::add(&word, value, Order::relaxed);
  }
  static std::int64_t replace(std::int64_t& word, std::int64_t expected, std::int64_t value) {
    const auto [seen, replaced] = atomics::compare_and_swap(&word, expected, value, Order::relaxed);
    return seen;
  }
};

/// Lets workers into one job after another. Only the caller writes the notice that all of them
/// watch, and each worker only a flag of its own. A worker raises its flag and then checks the
/// notice; the caller changes the notice and then checks the flags. So one of them sees the other.
template <class Memory = SharedMemory>
class Gate {
 public:
  /// A job's serial number above bit 16, and below that its threads, or 0 once it is closed.
  std::int64_t notice() const { return Memory::load(notice_, Order::seq_cst); }
  static bool invites(std::int64_t notice, int worker) { return worker < (notice & 0xFFFF); }

  void open(int threads) { Memory::store(notice_, ++jobs_ << 16 | threads, Order::seq_cst); }
  void close() { Memory::store(notice_, jobs_ << 16, Order::seq_cst); }
  bool is_inside(int worker) const { return Memory::load(flag(worker), Order::seq_cst) != 0; }

  /// Calls `work` if the job of that notice is still open.
  void join(std::int64_t seen, int worker, FunctionRef<void()> work) {
    Memory::store(flag(worker), 1, Order::seq_cst);
    if (notice() == seen) work();
    Memory::store(flag(worker), 0, Order::release);
  }

 private:
  using Order = atomics::Order;
  struct alignas(64) Line {
    std::int64_t word = 0;
  };
  std::int64_t& flag(int worker) const { return flags_[static_cast<std::size_t>(worker)].word; }

  alignas(64) std::int64_t notice_ = 0;
  alignas(64) std::int64_t jobs_ = 0;
  mutable std::array<Line, kMaxThreads> flags_;
};

/// Each thread starts on a contiguous share of its own, which keeps its memory accesses in one
/// stream, and then helps its neighbour. After that it joins a sweep, which hands each share to one
/// more helper. So a single thread finishes the job if no other comes.
template <class Memory = SharedMemory>
class Job {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): unused shares cost nothing.
  Job(std::int64_t count, std::int64_t grain, int threads,
      FunctionRef<void(std::int64_t, std::int64_t)> body)
      : count_(count), grain_(grain), shares_(std::min(threads, kMaxShares)), body_(body) {
    const std::int64_t grains = ceil_div(count, grain);
    for (int i = 0; i < shares_; ++i) share(i) = {grains * i / shares_, grains * (i + 1) / shares_};
  }

  void work(int thread) noexcept {
    try {
      drain(share(thread));
      drain(share(thread + 1));
      while (shares_ > 2 && Memory::load(swept_, Order::relaxed) < shares_)
        drain(share(Memory::add(swept_, 1)));
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  using Order = atomics::Order;
  static constexpr int kMaxShares = 256;

  struct alignas(64) Share {
    std::int64_t next;
    std::int64_t end;
  };
  Share& share(std::int64_t index) { return all_[static_cast<std::size_t>(index % shares_)]; }

  /// Pieces shrink as the share empties: few of them, and yet the threads finish together.
  void drain(Share& share) {
    std::int64_t first = Memory::load(share.next, Order::relaxed);
    while (first < share.end && !failed_.load(std::memory_order_relaxed)) {
      const std::int64_t last = first + ceil_div(share.end - first, 4);
      const std::int64_t seen = Memory::replace(share.next, first, last);
      if (seen == first) body_(first * grain_, std::min(last * grain_, count_));
      first = seen == first ? last : seen;
    }
  }

  std::array<Share, kMaxShares> all_;
  alignas(64) std::int64_t swept_ = 0;
  alignas(64) std::int64_t count_;
  std::int64_t grain_;
  int shares_;
  FunctionRef<void(std::int64_t, std::int64_t)> body_;
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

}  // namespace anybit
