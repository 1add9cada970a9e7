#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "anybit/ops/kv_layout.hpp"
#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// The rotations for `rope`, computed once for all layers: positions[t] (i32) and
/// frequencies[d / 2] (f32) → f32[t, 2, d / 2], the cosines and then the sines of
/// position · frequency. That product is rounded to float32, as it is in training.
struct RopeTable {
  static constexpr std::string_view name = "rope_table";
  ANYBIT_INPUTS(positions, frequencies);
  static constexpr std::array by_rows{at.positions};
  static OutputTypes infer(const Types& in);
};

/// Rotary position embedding of x[t, heads · d]. In each head, elements i and i + d / 2 turn by
/// the table's angle i.
struct Rope {
  static constexpr std::string_view name = "rope";
  ANYBIT_INPUTS(x, table);
  static constexpr std::array by_rows{at.x, at.table};
  static OutputTypes infer(const Types& in);
};

/// Causal grouped-query attention over a KV cache; see KvLayout. Row i of q[t, heads · d] and of
/// k, v[t, kv_heads · d] is position start + i, where `start` is an i32 scalar. The op writes k and
/// v to the cache, rounded to its dtype; then each query head h reads positions 0 to its own from
/// kv head h / (heads / kv_heads). The output has the type of q.
struct Attention {
  static constexpr std::string_view name = "attention";
  ANYBIT_INPUTS(q, k, v, key_cache, value_cache, start);
  static constexpr std::array by_rows{at.q, at.k, at.v};
  static constexpr std::array updates{at.key_cache, at.value_cache};
  static constexpr std::array inspects{at.start};
  /// Multiplies the scores; 1 / sqrt(d) if not set.
  std::optional<float> scale;
  /// If positive, a query sees only this many positions, its own included.
  std::int64_t window = 0;
  ANYBIT_ATTRIBUTES(scale, window);

  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);

  /// The sizes of a valid node.
  struct Extents {
    std::int64_t tokens, heads, kv_heads, head_size;
    /// The elements that follow a key or a value in the cache.
    std::int64_t scale_bytes = 0;

    KvLayout layout() const { return {kv_heads, head_size + scale_bytes}; }
    std::int64_t page_offset(std::int64_t kv_head, std::int64_t position) const {
      return layout().page_offset(kv_head, position);
    }
    std::int64_t key_index(std::int64_t kv_head, std::int64_t position, std::int64_t i) const {
      return layout().key_index(kv_head, position, i);
    }
    std::int64_t value_index(std::int64_t kv_head, std::int64_t position, std::int64_t i) const {
      return layout().value_index(kv_head, position, i);
    }
  };
  static Extents extents(const Shape& q, const Shape& key_cache, std::int64_t scale_bytes = 0) {
    const KvLayout layout = KvLayout::of_keys(key_cache);
    const std::int64_t head_size = layout.head_size - scale_bytes;
    return {q[0], q[1] / head_size, layout.kv_heads, head_size, scale_bytes};
  }
  float scale_for(std::int64_t head_size) const;
  /// The oldest position that a query at `position` sees.
  std::int64_t first_visible(std::int64_t position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
};

/// The same over caches of i8, in which each key and each value has one element more: a byte for
/// its scale. It is stored as the nearest whole multiples of that scale, ties to even.
struct Attention8Bit : Attention {
  static constexpr std::string_view name = "attention_8bit";
  static constexpr std::int64_t kScaleBytes = 1;
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): ops are never called through a
  // base.
  OutputTypes infer(const Types& in) const;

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
