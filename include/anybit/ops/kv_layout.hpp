// Where one layer's keys and values lie. A KV cache is made of pages of positions, so it grows
// along its first dimension:
//
//   keys    [pages, kv_heads, head_size, kPageTokens]
//   values  [pages, kv_heads, kPageTokens, head_size]
//
// Keys are transposed so that both products of attention run along contiguous memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "anybit/core/shape.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

inline constexpr std::int64_t kPageTokens = 32;

struct KvLayout {
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;

  /// From the shape of the keys, which has four dimensions.
  static KvLayout of_keys(const Shape& keys) { return {keys[1], keys[2]}; }
  static std::int64_t pages_for(std::int64_t positions) { return ceil_div(positions, kPageTokens); }
  /// How many positions keys or values of this shape hold.
  static std::int64_t capacity(const Shape& cache) { return cache[0] * kPageTokens; }

  Shape keys(std::int64_t pages) const { return {pages, kv_heads, head_size, kPageTokens}; }
  Shape values(std::int64_t pages) const { return {pages, kv_heads, kPageTokens, head_size}; }
  /// The elements of one position's keys, or of its values.
  std::int64_t width() const { return kv_heads * head_size; }

  /// Where a kv head's part of a page begins, in either cache.
  std::int64_t page_offset(std::int64_t kv_head, std::int64_t position) const {
    return (position / kPageTokens * kv_heads + kv_head) * head_size * kPageTokens;
  }
  std::int64_t key_index(std::int64_t kv_head, std::int64_t position, std::int64_t i) const {
    return page_offset(kv_head, position) + i * kPageTokens + position % kPageTokens;
  }
  std::int64_t value_index(std::int64_t kv_head, std::int64_t position, std::int64_t i) const {
    return page_offset(kv_head, position) + position % kPageTokens * head_size + i;
  }

  /// For copying runs of positions: either page is [count, kPageTokens, elements].
  struct Lines {
    std::int64_t count, elements;
  };
  Lines key_lines() const { return {width(), 1}; }
  Lines value_lines() const { return {kv_heads, head_size}; }
};

/// In caches of i8, each key and each value has one element more: a byte for its scale. It is
/// stored as the nearest whole multiples of that scale, ties to even.
struct KvBytes {
  static constexpr std::int64_t kScaleBytes = 1;
  /// The elements that follow a key or a value in a cache of this dtype.
  static std::int64_t extra_in(DType cache) { return cache == DType::i8 ? kScaleBytes : 0; }

  /// The byte is a float of 5 bits of exponent and 3 of mantissa, from 2^-22 up. The last is NaN.
  static constexpr std::int32_t kFirstScale = (127 - 22) << 3;
  static constexpr int kScaleShift = 20;
  static float scale_of(std::uint8_t byte) {
    return byte == 255 ? NAN : std::bit_cast<float>((kFirstScale + byte) << kScaleShift);
  }
  /// The least that is absmax / 127 or more.
  static std::uint8_t byte_for(float absmax) {
    const std::int64_t bits = std::bit_cast<std::uint32_t>(absmax / 127);
    return static_cast<std::uint8_t>(std::clamp<std::int64_t>(
        ceil_div(bits, std::int64_t{1} << kScaleShift) - kFirstScale, 0, 255));
  }
};

}  // namespace anybit::ops
#pragma GCC visibility pop
