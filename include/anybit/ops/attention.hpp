#pragma once

#include "anybit/core/function_ref.hpp"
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

/// `Attention` for rows of several sequences, whose pages lie anywhere in the caches. Row i is
/// position positions[i] of sequence s = sequences[i], and page p of that sequence is page
/// page_table[s, p] of the caches; all three are i32. Sequences ascend, and the positions of one
/// are consecutive. They may share the pages that none of them writes to.
///
/// The caches may also be of i8; see `KvBytes`. With sinks f32[heads], a head's softmax has that
/// one more score, whose value is zero.
struct PagedAttention {
  static constexpr std::string_view name = "paged_attention";
  ANYBIT_INPUTS(q, k, v, key_cache, value_cache, positions, sequences, page_table, sinks);
  static constexpr std::array by_rows{at.q, at.k, at.v, at.positions, at.sequences};
  static constexpr std::array updates{at.key_cache, at.value_cache};
  static constexpr std::array inspects{at.positions, at.sequences, at.page_table};
  std::optional<float> scale;
  std::int64_t window = 0;
  ANYBIT_ATTRIBUTES(scale, window);

  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);
  /// What it does for each sequence.
  Attention plain() const { return {scale, window}; }

  /// The rows of one sequence.
  struct Rows {
    std::int64_t first, count;
    /// The position of the first.
    std::int64_t start;
    /// The sequence's row of the page table; null stands for 0, 1, 2, ...
    const std::int32_t* pages;

    /// Where a position is in the caches.
    std::int64_t place_of(std::int64_t position) const {
      if (pages == nullptr) return position;
      return pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
    }
  };
  /// Goes through the sequences of a valid node, whose inputs that it inspects are on the host.
  static void for_each_sequence(const Inputs<const Tensor&>& in,
                                FunctionRef<void(const Rows&)> visit);
};

/// An encoder's attention: each row of q sees all rows of its own sequence, and nothing is kept.
/// q, k, v and the output are [t, heads · d], and sequences i32[t] ascends.
struct SelfAttention {
  static constexpr std::string_view name = "self_attention";
  ANYBIT_INPUTS(q, k, v, sequences);
  static constexpr std::array inspects{at.sequences};
  std::int64_t heads = 1;
  ANYBIT_ATTRIBUTES(heads);

  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);
  /// Where the sequence ends that begins at row `first`.
  static std::int64_t end_of_sequence(const Tensor& sequences, std::int64_t first);
};

}  // namespace anybit::ops
#pragma GCC visibility pop
