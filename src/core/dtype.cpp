#include "anybit/core/dtype.hpp"

#include <array>
#include <cmath>
#include <ostream>

#include "core/text.hpp"

namespace anybit {
namespace {

constexpr std::uint32_t kFloatInfinity = 0x7F800000;
constexpr std::uint32_t kExponentBiasGap = std::uint32_t{127 - 15} << 23;

/// `bits >> shift`, rounded to nearest, ties to even.
std::uint32_t shift_rounding(std::uint32_t bits, int shift) {
  const std::uint32_t below_half = (1U << (shift - 1)) - 1;
  return (bits + below_half + ((bits >> shift) & 1)) >> shift;
}

}  // namespace

Float16::Float16(float value) {
  const float magnitude = std::fabs(value);
  std::uint32_t result = 0;
  if (std::isnan(value)) {
    result = 0x7E00;
  } else if (magnitude >= 65520.0F) {
    result = 0x7C00;
  } else if (magnitude < 0x1p-14F) {
    result = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else {
    result = shift_rounding(std::bit_cast<std::uint32_t>(magnitude) - kExponentBiasGap, 13);
  }
  bits = static_cast<std::uint16_t>(result | (std::signbit(value) ? 0x8000 : 0));
}

Float16::operator float() const {
  const std::uint32_t rest = bits & 0x7FFFU;
  float magnitude = 0;
  if (rest >= 0x7C00) {
    magnitude = std::bit_cast<float>(kFloatInfinity | (rest << 13));
  } else if (rest < 0x0400) {
    magnitude = static_cast<float>(rest) * 0x1p-24F;
  } else {
    magnitude = std::bit_cast<float>((rest << 13) + kExponentBiasGap);
  }
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

BFloat16::BFloat16(float value)
    : bits(static_cast<std::uint16_t>(
          std::isnan(value) ? 0x7FC0 : shift_rounding(std::bit_cast<std::uint32_t>(value), 16))) {}

std::string_view to_string(DType dtype) {
  constexpr std::array kNames{"f32", "f16", "bf16", "i8", "u8", "i32", "i64"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

DType parse_dtype(std::string_view name) {
  using enum DType;
  constexpr std::array kLongNames{"float32", "float16", "bfloat16", "int8",
                                  "uint8",   "int32",   "int64"};
  for (std::size_t i = 0; i < kLongNames.size(); ++i) {
    if (equal_ignoring_case(name, kLongNames[i])) return static_cast<DType>(i);
  }
  return parse_choice<DType>("dtype", name, {f32, f16, bf16, i8, u8, i32, i64});
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

}  // namespace anybit
