#include "core/background.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <stdexcept>

#include "anybit/core/parallel.hpp"

namespace anybit {
namespace {

TEST(Background, StandsStillForItsOwnerAndEndsWithIt) {
  std::atomic<std::int64_t> done = 0;
  Background endless([&] {
    while (true) parallel_for(1000, 1, [&](std::int64_t a, std::int64_t b) { done += b - a; });
  });
  while (done == 0) EXPECT_FALSE(endless.wait(0.001));
  endless.interrupt([&] {
    const std::int64_t before = done;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_EQ(done, before);
  });
}

TEST(Background, HandsOverWhatItsWorkThrows) {
  Background failing([] { throw std::range_error("no"); });
  EXPECT_THROW(failing.wait(600), std::range_error);
}

}  // namespace
}  // namespace anybit
