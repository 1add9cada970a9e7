// The oracle is the C library, in long double.
#include "core/portable_math.hpp"

#include "testing.hpp"

namespace anybit {
namespace {

/// Calls `check` with seeded numbers between two bounds.
void for_numbers(double least, double most, const std::function<void(double)>& check) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<double> uniform(least, most);
  for (int i = 0; i < 2000 && !testing::Test::HasFailure(); ++i) check(uniform(random));
}

double relative_error(double got, long double wanted) {
  return static_cast<double>(std::fabs(got / wanted - 1));
}

TEST(PortableMath, ExpIsWithinItsBounds) {
  for (const double most : {1.0, 87.0, 700.0}) {
    for_numbers(-most, most, [](double x) {
      EXPECT_LE(relative_error(portable::exp(x), expl(x)), (2 + std::fabs(x) / 2) * 0x1p-52) << x;
      const auto narrow = static_cast<float>(std::clamp(x, -87.0, 87.0));
      EXPECT_LE(relative_error(portable::exp(narrow), expl(narrow)), 0x1p-22) << narrow;
    });
  }
  EXPECT_EQ(portable::exp(0.0F), 1);
  for (const float x : {88.5F, 1e30F, HUGE_VALF}) {
    EXPECT_EQ(portable::exp(-x), 0) << x;
    EXPECT_EQ(portable::exp(x), HUGE_VALF) << x;
    EXPECT_EQ(portable::exp(-10.0 * x), 0) << x;
  }
  EXPECT_TRUE(std::isnan(portable::exp(NAN)));
}

TEST(PortableMath, LogAndPowAreWithinTheirBounds) {
  for (const double most : {1e-6, 1.0, 740.0}) {
    for_numbers(-most, std::min(most, 700.0), [](double power) {
      const double x = std::exp(power);
      EXPECT_LE(relative_error(portable::log(x), logl(x)), 0x1p-50) << x;
    });
  }
  for_numbers(0, 1, [](double y) {
    EXPECT_LE(relative_error(portable::pow(5e5, y), powl(5e5, y)), 1e-14) << y;
  });
  EXPECT_EQ(portable::log(1), 0);
  EXPECT_EQ(portable::log(0), -HUGE_VAL);
  EXPECT_EQ(portable::log(HUGE_VAL), HUGE_VAL);
  EXPECT_TRUE(std::isnan(portable::log(-1)));
  EXPECT_EQ(portable::pow(0, 3), 0);
  EXPECT_EQ(portable::pow(0, 0), 1);
}

TEST(PortableMath, CosAndSinAreWithinTheirBounds) {
  for (const double most : {7.0, 1e6, 1e10}) {
    for_numbers(-most, most, [](double angle) {
      const auto [cos, sin] = portable::cos_and_sin(angle);
      const double allowed = 1e-13 + 1e-16 * std::fabs(angle);
      EXPECT_NEAR(cos, static_cast<double>(cosl(angle)), allowed) << angle;
      EXPECT_NEAR(sin, static_cast<double>(sinl(angle)), allowed) << angle;
    });
  }
  EXPECT_TRUE(std::isnan(portable::cos_and_sin(HUGE_VAL).cos));
}

}  // namespace
}  // namespace anybit
