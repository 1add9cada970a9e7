// From a byte for each code to the planes that `CodePlanes` draws.
#pragma once

#include <cstring>

#include "anybit/ops/format.hpp"

namespace anybit::ops {

/// One plane of a run: bits kFrom to kFrom + kWidth of each code.
template <int kWidth, int kFrom>
void write_plane(const std::uint8_t* __restrict codes, std::uint8_t* __restrict plane) {
  constexpr std::uint32_t kMask = ((1U << kWidth) - 1) * 0x01010101;
  for (int i = 0; i < CodePlanes::kRun * kWidth / 32; ++i, plane += 4) {
    std::uint32_t word = 0;
    for (int shift = 0; shift < 8; shift += kWidth, codes += 4) {
      std::uint32_t four = 0;
      std::memcpy(&four, codes, sizeof(four));
      word |= (four >> kFrom & kMask) << shift;
    }
    std::memcpy(plane, &word, sizeof(word));
  }
}

/// It reads whole runs, however many codes there are.
template <int kBits>
void write_planes(const std::uint8_t* codes, std::int64_t count, std::uint8_t* out) {
  constexpr CodePlanes kPlanes(kBits);
  for (; count > 0;
       count -= CodePlanes::kRun, codes += CodePlanes::kRun, out += kPlanes.run_bytes()) {
    write_plane<kPlanes.low, 0>(codes, out);
    if constexpr (kPlanes.high != 0)
      write_plane<kPlanes.high, kPlanes.low>(codes, out + CodePlanes::kRun / 8 * kPlanes.low);
  }
}

}  // namespace anybit::ops
