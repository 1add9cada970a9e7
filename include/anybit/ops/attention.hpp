#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// The rotations for `rope`, computed once for all layers: positions[t] (i32) and
/// frequencies[d / 2] (f32) → f32[t, 2, d / 2], the cosines and then the sines of
/// position · frequency. That product is rounded to float32, as it is in training.
struct RopeTable {
  static constexpr std::string_view name = "rope_table";
  static constexpr std::array inputs{"positions", "frequencies"};
  static OutputTypes infer(const Operands& in);
};

/// Rotary position embedding of x[t, heads · d]. In each head, elements i and i + d / 2 turn by
/// the table's angle i.
struct Rope {
  static constexpr std::string_view name = "rope";
  static constexpr std::array inputs{"x", "table"};
  static OutputTypes infer(const Operands& in);
};

/// A KV cache is made of pages of this many positions, so it grows along its first dimension:
///
///   keys    [pages, kv_heads, d, kPageTokens]
///   values  [pages, kv_heads, kPageTokens, d]
///
/// Keys are transposed so that both products of attention run along contiguous memory.
inline constexpr std::int64_t kPageTokens = 32;

/// Causal grouped-query attention over a KV cache. Row i of q[t, heads · d] and of
/// k, v[t, kv_heads · d] is position start + i, where `start` is an i32 scalar. The op writes k and
/// v to the cache, rounded to its dtype; then each query head h reads positions 0 to its own from
/// kv head h / (heads / kv_heads). The output has the type of q.
struct Attention {
  static constexpr std::string_view name = "attention";
  static constexpr std::array inputs{"q", "k", "v", "key_cache", "value_cache", "start"};
  static constexpr std::array<std::size_t, 2> updates{3, 4};
  static constexpr std::array<std::size_t, 1> inspects{5};
  /// Multiplies the scores; 1 / sqrt(d) if not set.
  std::optional<float> scale;
  /// If positive, a query sees only this many positions, its own included.
  std::int64_t window = 0;

  OutputTypes infer(const Operands& in) const;
  static void check_values(std::span<const Tensor> in);

  /// The sizes of a valid node.
  struct Extents {
    std::int64_t tokens, heads, kv_heads, head_size;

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
  };
  static Extents extents(const Shape& q, const Shape& key_cache) {
    return {q[0], q[1] / key_cache[2], key_cache[1], key_cache[2]};
  }
  float scale_for(std::int64_t head_size) const;
  /// The oldest position that a query at `position` sees.
  std::int64_t first_visible(std::int64_t position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
};

}  // namespace anybit::ops
#pragma GCC visibility pop
