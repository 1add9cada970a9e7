// f16, without branches, so that the compiler can take all lanes at once.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace emulator {

/// Of the low 16 bits.
inline float from_half(std::uint32_t bits) {
  const std::uint32_t size = (bits & 0x7FFF) << 13;
  // As a float, those bits are 2^112 times too small. A subnormal one would be slow to multiply.
  const float normal = std::bit_cast<float>(size + (112 << 23));
  const float subnormal = static_cast<float>(static_cast<int>(bits & 0x3FF)) * 0x1p-24F;
  const std::uint32_t magnitude = size >= 0x7C00 << 13   ? size | 0x7F800000
                                  : size >= 0x0400 << 13 ? std::bit_cast<std::uint32_t>(normal)
                                                         : std::bit_cast<std::uint32_t>(subnormal);
  return std::bit_cast<float>(magnitude | (bits & 0x8000) << 16);
}

/// To the nearest, ties to even. It takes a double, which holds a · b + c of halves well enough.
inline std::uint32_t to_half(double value) {
  const auto bits = std::bit_cast<std::int64_t>(value);
  const std::int64_t size = bits & INT64_MAX;
  const std::int64_t exponent = std::clamp<std::int64_t>(
      static_cast<std::int64_t>(static_cast<std::uint64_t>(size) >> 52), 1023 - 14, 1023 + 16);
  // Added to this power of two, the value's last bit is that of an f16.
  const std::int64_t power = (exponent + 42) << 52;
  const std::int64_t steps =
      std::bit_cast<std::int64_t>(std::bit_cast<double>(size) + std::bit_cast<double>(power)) -
      power;
  const std::int64_t finite =
      std::min<std::int64_t>(steps + ((exponent - (1023 - 14)) << 10), 0x7C00);
  const std::int64_t all =
      size > std::int64_t{0x7FF} << 52 ? 0x7FFF : finite | (bits < 0 ? 0x8000 : 0);
  return static_cast<std::uint32_t>(all);
}

}  // namespace emulator
