#include <cmath>

#include "testing.hpp"

namespace anybit {
namespace {

template <class Half>
float from_bits(int bits) {
  return static_cast<float>(std::bit_cast<Half>(static_cast<std::uint16_t>(bits)));
}

/// Between every two neighbours: below the middle goes down, above goes up, a tie goes to even.
template <class Half>
void expect_nearest_even(int largest_finite) {
  for (int bits = 0; bits < largest_finite; ++bits) {
    const float low = from_bits<Half>(bits);
    const float middle = low + (from_bits<Half>(bits + 1) - low) / 2;
    ASSERT_EQ(Half(low).bits, bits);
    ASSERT_EQ(Half(-low).bits, bits | 0x8000);
    ASSERT_EQ(Half(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(Half(std::nextafter(middle, INFINITY)).bits, bits + 1);
    ASSERT_EQ(Half(middle).bits, bits + bits % 2);
  }
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(NAN))));
  EXPECT_EQ(static_cast<float>(Half(-INFINITY)), -INFINITY);
}

TEST(DType, Float16HasTheValuesOfTheStandard) {
  for (int bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const int significand = (bits & 0x3FF) + (exponent == 0 ? 0 : 0x400);
    ASSERT_EQ(from_bits<Float16>(bits), std::ldexp(significand, std::max(exponent, 1) - 25));
  }
  EXPECT_EQ(static_cast<float>(Float16(65519.0F)), 65504);
  EXPECT_EQ(static_cast<float>(Float16(65520.0F)), INFINITY);
}

TEST(DType, HalvesRoundToNearestEven) {
  expect_nearest_even<Float16>(0x7BFF);
  expect_nearest_even<BFloat16>(0x7F7F);
}

}  // namespace
}  // namespace anybit
