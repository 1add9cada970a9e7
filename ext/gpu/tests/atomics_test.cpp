// A million updates on four slots, by the kernels of atomics.cl. It needs a device with 64-bit
// atomics and double precision, and fails without one.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "embedded.hpp"
#include "gpu/driver.hpp"

namespace anybit::ext::gpu {
namespace {

constexpr std::size_t kUpdates = std::size_t{1} << 20;
/// Each success of a compare-and-swap costs all the others an attempt. With all the threads that a
/// large GPU runs at once, the test would take many minutes.
constexpr std::size_t kThreads = 1024;
constexpr std::size_t kSlots = 4;
constexpr std::size_t kEach = kUpdates / kSlots;

enum class What : std::uint8_t {
  add,
  sub,
  min,
  max,
  swap,
  retry,
  modify,
  store,
  bit_and,
  bit_or,
  bit_xor
};

Driver& driver() {
  static Driver* const opened = open_driver(embedded()).release();
  return *opened;
}

template <class T>
class Atomics : public testing::Test {
 protected:
  /// High enough to need the upper half of a 64-bit word.
  static constexpr T kStart = static_cast<T>(sizeof(T) == 8 ? 1LL << 40 : 1LL << 21);

  struct Slot {
    T last;
    std::vector<T> given;
    std::vector<T> seen;
  };

  /// Each slot's story, relaxed and then with stronger orderings.
  static std::vector<Slot> contend(What what, std::vector<T> values = std::vector<T>(kUpdates),
                                   T start = kStart) {
    const char* kind = std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "i" : "u";
    const std::string kernel = std::string("contend_") + kind + std::to_string(8 * sizeof(T));
    std::vector<Slot> result;
    for (const bool strong : {false, true}) {
      std::vector<T> slots(kSlots, start);
      std::vector<T> seen(kUpdates);
      const Tensor slots_there = upload(slots);
      const Tensor values_there = upload(values);
      const Tensor seen_there = upload(seen);
      driver().launch(kernel, kThreads / kWorkGroup, slots_there, values_there, seen_there,
                      kUpdates, kThreads, what, strong);
      take_back(slots_there, slots);
      take_back(values_there, values);
      take_back(seen_there, seen);
      for (std::size_t i = 0; i < kSlots; ++i) {
        Slot& slot = result.emplace_back(Slot{slots[i]});
        for (std::size_t update = i; update < kUpdates; update += kSlots) {
          slot.given.push_back(values[update]);
          slot.seen.push_back(seen[update]);
        }
      }
    }
    return result;
  }

  /// 0 to kUpdates - 1 above `first`, shuffled.
  static std::vector<T> distinct(T first) {
    std::vector<T> values(kUpdates);
    for (std::size_t i = 0; i < kUpdates; ++i)
      values[i] = first + static_cast<T>(i * 40503 % kUpdates);
    return values;
  }

  /// Whether no two are the same, and all are within `count` of `first`.
  static bool each_once(const std::vector<T>& values, T first, std::size_t count) {
    std::vector<char> taken(count);
    return std::all_of(values.begin(), values.end(), [&](T value) {
      return value >= first && value < first + static_cast<T>(count) &&
             taken[static_cast<std::size_t>(value - first)]++ == 0;
    });
  }

 private:
  static Tensor upload(const std::vector<T>& data) {
    const Tensor tensor{.buffer = driver().allocate(data.size() * sizeof(T))};
    driver().upload(data.data(), tensor.buffer, 0, data.size() * sizeof(T));
    return tensor;
  }
  static void take_back(const Tensor& tensor, std::vector<T>& data) {
    driver().download(tensor.buffer, 0, data.data(), data.size() * sizeof(T));
    driver().free(tensor.buffer);
  }
};

using Types =
    testing::Types<std::int32_t, std::uint32_t, float, std::int64_t, std::uint64_t, double>;
TYPED_TEST_SUITE(Atomics, Types, );

TYPED_TEST(Atomics, CountExactlyAndGiveEachOldValueOnce) {
  const TypeParam start = TestFixture::kStart;
  const auto steps = static_cast<TypeParam>(kEach);
  for (const What what : {What::add, What::retry, What::modify}) {
    for (const auto& slot : this->contend(what)) {
      EXPECT_EQ(slot.last, start + steps);
      EXPECT_TRUE(this->each_once(slot.seen, start, kEach));
    }
  }
  for (const auto& slot : this->contend(What::sub)) {
    EXPECT_EQ(slot.last, start - steps);
    EXPECT_TRUE(this->each_once(slot.seen, start - steps + 1, kEach));
  }
}

TYPED_TEST(Atomics, SwapsFormOneChainAndStoresAreWhole) {
  const TypeParam start = TestFixture::kStart;
  for (auto& slot : this->contend(What::swap, this->distinct(start + 1))) {
    slot.seen.push_back(slot.last);
    EXPECT_TRUE(this->each_once(slot.seen, start, kUpdates + 1));
  }
  for (const auto& slot : this->contend(What::store, this->distinct(start + 1)))
    EXPECT_EQ(std::count(slot.given.begin(), slot.given.end(), slot.last), 1);
}

TYPED_TEST(Atomics, FindTheExtremes) {
  // Across zero, or for unsigned types across the wrap.
  const auto values = this->distinct(static_cast<TypeParam>(-500000));
  for (const auto& slot : this->contend(What::min, values, 77))
    EXPECT_EQ(slot.last, *std::min_element(slot.given.begin(), slot.given.end()));
  for (const auto& slot : this->contend(What::max, values, 77))
    EXPECT_EQ(slot.last, *std::max_element(slot.given.begin(), slot.given.end()));
}

TYPED_TEST(Atomics, HandleBitsOrSpecialValues) {
  using T = TypeParam;
  std::vector<T> values(kUpdates);
  if constexpr (std::is_integral_v<T>) {
    for (std::size_t i = 0; i < kUpdates; ++i)
      values[i] = static_cast<T>(i * i * 0x9E3779B97F4A7C15);
    for (const auto& slot : this->contend(What::bit_xor, values, 0)) {
      T expected = 0;
      for (const T value : slot.given) expected ^= value;
      EXPECT_EQ(slot.last, expected);
    }
    // Each slot gets every fourth bit.
    for (std::size_t i = 0; i < kUpdates; ++i)
      values[i] = static_cast<T>(1ULL << i % (8 * sizeof(T)));
    const auto set = this->contend(What::bit_or, values, 0);
    for (T& value : values) value = ~value;
    const auto cleared = this->contend(What::bit_and, values, ~T{0});
    for (std::size_t i = 0; i < set.size(); ++i) {
      EXPECT_EQ(set[i].last, static_cast<T>(0x1111111111111111ULL << i % kSlots));
      EXPECT_EQ(cleared[i].last, static_cast<T>(~set[i].last));
    }
  } else {
    values[4000] = NAN;
    values[4001] = -T{0};
    const auto least = this->contend(What::min, values, 0);
    const auto most = this->contend(What::max, values, -T{0});
    EXPECT_TRUE(std::isnan(least[0].last) && std::isnan(most[0].last));
    EXPECT_TRUE(std::signbit(least[1].last) && !std::signbit(most[1].last));
  }
}

}  // namespace
}  // namespace anybit::ext::gpu
