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

/// Causal grouped-query attention over a KV cache, for rows of several sequences; see KvLayout. Row
/// i of q[t, heads · d] and of k, v[t, kv_heads · d] is place positions[i] of sequence
/// s = sequences[i], and page p of that sequence is page page_table[s, p] of the caches; all three
/// are i32. Sequences ascend, and the positions of one are consecutive. They may share the pages
/// that none of them writes to.
///
/// The op writes k and v to the caches, rounded to their dtype, which may also be i8; see
/// `KvBytes`. Then each query head h reads places 0 to its own from kv head h / (heads / kv_heads).
/// With sinks f32[heads], a head's softmax has that one more score, whose value is zero. The output
/// has the dtype of q, and a value for each head.
///
/// With `rotation`, a table as `rope` takes it, q and k go through `rope` first, and must be f32.
/// The planner joins those nodes for a backend that takes the result.
///
/// With `chosen` i32[t, pages], a row sees place i of its page p only if its word p has bit i. Each
/// must see some place. One that it skips so must hold no NaN or infinity.
///
/// With `last_seen` i32[t], a row sees up to that place, which may be later than its own, as within
/// a picture, or earlier. It is within the row's window, and not past its sequence's last row.
/// Those of a sequence ascend.
struct PagedAttention {
  static constexpr std::string_view name = "paged_attention";
  ANYBIT_INPUTS(q, k, v, key_cache, value_cache, positions, sequences, page_table, sinks, rotation,
                chosen, last_seen);
  static constexpr std::array by_rows{at.q,         at.k,        at.v,      at.positions,
                                      at.sequences, at.rotation, at.chosen, at.last_seen};
  static constexpr std::array updates{at.key_cache, at.value_cache};
  static constexpr std::array inspects{at.positions, at.sequences, at.page_table, at.last_seen};
  /// Multiplies the scores; 1 / sqrt(d) if not set.
  std::optional<float> scale;
  /// If positive, a query sees only this many positions, its own included.
  std::int64_t window = 0;
  /// If positive, a value has so many elements, up to d. Then v and its cache may be left out, and
  /// a key's first elements serve as its value, as in latent attention.
  std::int64_t value_size = 0;
  /// Unless it is `exact`, a backend may round q and the softmax's weights to f16.
  Precision precision = Precision::exact;
  /// If positive, a score s becomes cap · tanh(s / cap).
  float cap = 0;
  ANYBIT_ATTRIBUTES(scale, window, value_size, precision, cap);
  static constexpr std::array<std::string_view, 5> additions{"value_size", "rotation", "cap",
                                                             "chosen", "last_seen"};

  OutputTypes infer(const Types& in) const;
  void check_values(std::span<const Tensor> in) const;

  /// The sizes of a valid node.
  struct Extents {
    std::int64_t tokens, heads, kv_heads, head_size, value_size;
    /// The elements that follow a key or a value in the cache.
    std::int64_t scale_bytes;

    KvLayout keys() const { return {kv_heads, head_size + scale_bytes}; }
    KvLayout values() const { return {kv_heads, value_size + scale_bytes}; }
  };
  Extents extents(const Shape& q, const TensorType& key_cache) const {
    const KvLayout layout = KvLayout::of_keys(key_cache.shape);
    const std::int64_t extra = KvBytes::extra_in(key_cache.dtype);
    const std::int64_t d = layout.head_size - extra;
    return {q[0], q[1] / d, layout.kv_heads, d, value_size != 0 ? value_size : d, extra};
  }
  float scale_for(std::int64_t head_size) const;
  /// The oldest position that a query at `position` sees.
  std::int64_t first_visible(std::int64_t position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }

  /// The rows of one sequence.
  struct Rows {
    std::int64_t first, count;
    /// The position of the first.
    std::int64_t start;
    /// The sequence's row of the page table.
    const std::int32_t* pages;

    /// Where a position is in the caches.
    std::int64_t place_of(std::int64_t position) const {
      return pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
    }
  };
  /// Goes through the sequences of a valid node, whose inputs that it inspects are on the host.
  static void for_each_sequence(const Inputs<const Tensor&>& in,
                                FunctionRef<void(const Rows&)> visit);
};

/// The *indexer* of sparse attention: gives `chosen` for `paged_attention`, whose positions,
/// sequences and page_table it has. It writes k[t, d] to cache[pages, 1, kPageTokens, d], of any
/// float dtype. Places form *runs*, and the key of a run's last place stands for it:
///
///   score = Σ max(q · key, 0), over the heads of q[t, heads · d]
///
/// A row gets the `most` whole runs with the best scores, and the places after its last whole run.
/// Of equals the earlier is better, and a NaN counts as infinity. q and k are f32.
struct ChooseKeys {
  static constexpr std::string_view name = "choose_keys";
  ANYBIT_INPUTS(q, k, cache, positions, sequences, page_table);
  static constexpr std::array by_rows{at.q, at.k, at.positions, at.sequences};
  static constexpr std::array updates{at.cache};
  static constexpr std::array inspects{at.positions, at.sequences, at.page_table};
  /// The places in a run, a divisor of kPageTokens.
  std::int64_t run = 1;
  std::int64_t most = 1;
  ANYBIT_ATTRIBUTES(run, most);

  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);
  /// Where the key of a row's sequence at `position` begins in the cache.
  static std::int64_t key_index(const Inputs<const Tensor&>& in, std::int64_t row,
                                std::int64_t position) {
    const std::int64_t first = in.sequences.data<std::int32_t>()[row] * in.page_table.shape()[1];
    const std::int64_t page = in.page_table.data<std::int32_t>()[first + position / kPageTokens];
    return (page * kPageTokens + position % kPageTokens) * in.k.shape()[1];
  }
};

/// An encoder's attention: each row of q sees all rows of its own sequence, and nothing is kept.
/// q, k, v and the output are [t, heads · d], and sequences i32[t] ascends.
///
/// With by_distance f32[heads, 2 · reach + 1], the score of a key that comes n rows after its query
/// has element reach + n added. Farther keys get the first or the last element.
struct SelfAttention {
  static constexpr std::string_view name = "self_attention";
  ANYBIT_INPUTS(q, k, v, sequences, by_distance);
  static constexpr std::array inspects{at.sequences};
  std::int64_t heads = 1;
  /// If positive, a query sees only the rows that are fewer than this many away, on either side.
  std::int64_t window = 0;
  ANYBIT_ATTRIBUTES(heads, window);
  static constexpr std::array<std::string_view, 2> additions{"window", "by_distance"};

  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);
  /// Where the sequence ends that begins at row `first`.
  static std::int64_t end_of_sequence(const Tensor& sequences, std::int64_t first);
};

}  // namespace anybit::ops
#pragma GCC visibility pop
