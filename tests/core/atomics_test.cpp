#include <cmath>
#include <latch>
#include <thread>

#include "testing.hpp"

namespace anybit::atomics {
namespace {

constexpr std::size_t kUpdates = std::size_t{1} << 20;
constexpr std::size_t kThreads = 4;
constexpr std::size_t kSlots = 2;
constexpr std::size_t kPerSlot = kUpdates / kSlots;
constexpr std::array kOrders{Order::relaxed, Order::acquire, Order::release, Order::acq_rel,
                             Order::seq_cst};

template <class T>
class Atomics : public testing::Test {
 protected:
  /// High enough to need the upper half of a 64-bit word.
  static constexpr T kStart = static_cast<T>(sizeof(T) == 8 ? 1LL << 40 : 1LL << 21);
  static constexpr T kEach = static_cast<T>(kPerSlot);

  /// Calls `update(slot, i, order)` a million times from several threads, and keeps its results.
  void contend(T start, FunctionRef<T(T*, std::size_t, Order)> update) {
    slots.fill(start);
    std::latch ready(kThreads);
    std::vector<std::thread> threads;
    threads.reserve(kThreads);
    for (std::size_t part = 0; part < kThreads; ++part) {
      threads.emplace_back([&, part] {
        ready.arrive_and_wait();
        for (std::size_t i = part * kUpdates / kThreads; i < (part + 1) * kUpdates / kThreads; ++i)
          seen[i] = update(&slots[i % kSlots], i, kOrders[i % kOrders.size()]);
      });
    }
    for (std::thread& thread : threads) thread.join();
  }

  /// Whether, slot by slot, the results and the last value all differ, and lie in this range.
  bool each_once(T first, T last) const {
    for (std::size_t slot = 0; slot < kSlots; ++slot) {
      std::vector<char> taken(static_cast<std::size_t>(last - first) + 1);
      for (std::size_t i = slot; i < kUpdates + kSlots; i += kSlots) {
        const T value = i < kUpdates ? seen[i] : slots[slot];
        if (value < first || value > last || taken[static_cast<std::size_t>(value - first)]++)
          return false;
      }
    }
    return true;
  }

  std::array<T, kSlots> slots{};
  std::vector<T> seen = std::vector<T>(kUpdates);
};

using Words =
    testing::Types<std::int32_t, std::uint32_t, float, std::int64_t, std::uint64_t, double>;
TYPED_TEST_SUITE(Atomics, Words, );

TYPED_TEST(Atomics, CountExactlyAndGiveEachOldValueOnce) {
  using T = TypeParam;
  const T start = TestFixture::kStart;
  const T end = start + TestFixture::kEach;
  const auto by_add = [](T* slot, std::size_t, Order order) { return add(slot, 1, order); };
  const auto by_retry = [](T* slot, std::size_t, Order order) {
    for (T old = load(slot, order);;) {
      const Attempt<T> attempt = compare_and_swap(slot, old, old + 1, order);
      if (attempt.success || attempt.old == old) return attempt.success ? old : T{0};
      old = attempt.old;
    }
  };
  const auto by_modify = [](T* slot, std::size_t, Order order) {
    const Change<T> change = modify(slot, [](T x) -> T { return x + 1; }, order);
    return change.after == change.before + 1 ? change.before : T{0};
  };
  for (const auto update : {+by_add, +by_retry, +by_modify}) {
    this->contend(start, update);
    EXPECT_THAT(this->slots, Each(end));
    EXPECT_TRUE(this->each_once(start, end));
  }
  this->contend(end, [](T* slot, std::size_t, Order order) { return sub(slot, 1, order); });
  EXPECT_THAT(this->slots, Each(start));
  EXPECT_TRUE(this->each_once(start, end));
}

TYPED_TEST(Atomics, SwapsFormOneChain) {
  using T = TypeParam;
  const T start = TestFixture::kStart;
  this->contend(start, [=](T* slot, std::size_t i, Order order) {
    const std::size_t turn = i / kSlots;
    return swap(slot, start + 1 + static_cast<T>(turn), order);
  });
  EXPECT_TRUE(this->each_once(start, start + TestFixture::kEach));
}

TYPED_TEST(Atomics, FindTheExtremes) {
  using T = TypeParam;
  const T start = TestFixture::kStart;
  const auto step = [](std::size_t i) {
    const std::size_t turn = i / kSlots;
    return static_cast<T>(turn * 40503 % kPerSlot + 1);
  };
  this->contend(start,
                [=](T* slot, std::size_t i, Order o) { return min(slot, start - step(i), o); });
  EXPECT_THAT(this->slots, Each(start - TestFixture::kEach));
  this->contend(start,
                [=](T* slot, std::size_t i, Order o) { return max(slot, start + step(i), o); });
  EXPECT_THAT(this->slots, Each(start + TestFixture::kEach));
}

TYPED_TEST(Atomics, HandleBitsOrSpecialValues) {
  using T = TypeParam;
  if constexpr (std::is_integral_v<T>) {
    const auto bit = [](std::size_t i) { return static_cast<T>(1ULL << i % (8 * sizeof(T))); };
    const auto even = static_cast<T>(0x5555555555555555);
    this->contend(0, [=](T* slot, std::size_t i, Order o) { return bit_or(slot, bit(i), o); });
    EXPECT_THAT(this->slots, ElementsAre(even, ~even));
    this->contend(~T{0},
                  [=](T* slot, std::size_t i, Order o) { return bit_and(slot, ~bit(i), o); });
    EXPECT_THAT(this->slots, ElementsAre(~even, even));
    this->contend(5, [=](T* slot, std::size_t i, Order o) { return bit_xor(slot, bit(i), o); });
    EXPECT_THAT(this->slots, Each(5));
  } else {
    T x = 0;
    EXPECT_FALSE(compare_and_swap(&x, -T{0}, 1).success);
    min(&x, -T{0});
    EXPECT_TRUE(std::signbit(x));
    max(&x, 0);
    EXPECT_FALSE(std::signbit(x));
    min(&x, NAN);
    max(&x, 3);
    EXPECT_TRUE(std::isnan(add(&x, 1)));
  }
}

/// ThreadSanitizer reports a race here if an ordering is dropped.
TEST(AtomicOrder, PublishesOrdinaryWrites) {
  for (const auto& [writing, reading] : {std::pair{Order::release, Order::acquire},
                                         {Order::acquire, Order::release},
                                         {Order::acq_rel, Order::acq_rel}}) {
    std::string letter;
    std::int32_t ready = 0;
    std::thread writer([&, order = writing] {
      letter = "written";
      store(&ready, 1, order);
    });
    while (load(&ready, reading) == 0) std::this_thread::yield();
    EXPECT_EQ(letter, "written");
    writer.join();
  }
}

TEST(AtomicOrder, MakesALock) {
  std::uint32_t lock = 0;
  int counted = 0;
  const auto count = [&] {
    for (int i = 0; i < 50000; ++i) {
      while (!compare_and_swap(&lock, 0, 1, Order::acquire).success) std::this_thread::yield();
      ++counted;
      swap(&lock, 0, Order::release);
    }
  };
  std::thread other(count);
  count();
  other.join();
  EXPECT_EQ(counted, 100000);
}

}  // namespace
}  // namespace anybit::atomics
