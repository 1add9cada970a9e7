// Attention in tiles: a block of queries that share a kv head, against a stretch of positions.
//
// Keys are stored transposed, so scores and weighted values both come from one small kernel in
// which a lane is an output and nothing is summed across lanes. Stretches lie at fixed positions;
// each gives a partial result on its own, and the partials are merged in order. A query thus gets
// the same bits in a batch as among a few, where its stretches are spread over the threads instead.
#if defined(ANYBIT_CPU_FLOATS_ATTENTION_TILES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_FLOATS_ATTENTION_TILES_INL
#undef ANYBIT_CPU_FLOATS_ATTENTION_TILES_INL
#else
#define ANYBIT_CPU_FLOATS_ATTENTION_TILES_INL
#endif

#include <algorithm>
#include <bit>
#include <cmath>

#include "anybit/core/atomics.hpp"
#include "anybit/core/parallel.hpp"
#include "anybit/ops/attention.hpp"
#include "backends/cpu/floats/attention_steps-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

inline constexpr std::int64_t kStretch = 256;
inline constexpr std::int64_t kBlockRows = std::int64_t{4} * kQueryRows;
/// Bounds the buffers on the stack. Larger heads fall back to the next backend.
inline constexpr std::int64_t kMaxHeadSize = 576;
/// The scratch memory has room for so many tokens' partials of so many stretches.
inline constexpr std::int64_t kFewTokens = 16;
inline constexpr std::int64_t kWave = 32;
using ops::kPageTokens;
using InBytes = ops::KvBytes;
using Rows = ops::PagedAttention::Rows;

/// What the ops have in common.
struct Operands {
  ops::PagedAttention op;
  const Tensor &q, &k, &v, &key_cache, &value_cache, &sinks, &out;
  std::span<float> scratch;
  /// Otherwise a query sees as far ahead in its sequence as it sees back.
  bool causal = true;
  /// As in `SelfAttention`, or null.
  const Tensor* by_distance = nullptr;
  /// As in `PagedAttention`, or null.
  const Tensor* chosen = nullptr;
  const std::int32_t* last_seen = nullptr;
};

/// The rows of one sequence, on a cache of T. The queries of a kv head are numbered token by token.
template <class T>
class Call {
 public:
  Call(const Operands& in, const Rows& rows)
      : in_(in),
        rows_(rows),
        size_(in.op.extents(in.q.shape().with(0, rows.count), in.key_cache.type())),
        d_(size_.head_size),
        value_size_(size_.value_size),
        sharing_(size_.heads / size_.kv_heads),
        keys_(in.key_cache.data<T>()),
        values_(in.v.defined() ? in.value_cache.data<T>() : keys_),
        blocks_(ceil_div(size_.tokens * sharing_, kBlockRows)) {}

  /// First the keys and values go into the cache, a head of a token at a time.
  std::int64_t appends() const { return size_.kv_heads * size_.tokens; }
  void append(std::int64_t index) const { append_head(index / size_.tokens, index % size_.tokens); }

  /// Then come the blocks of queries. One reuses each stretch while that is in the CPU's cache.
  std::int64_t blocks() const { return size_.kv_heads * blocks_; }
  void attend_block(std::int64_t index) const {
    float queries[kBlockRows * kMaxHeadSize];
    float totals[kBlockRows * (kMaxHeadSize + kPartialExtra)];
    float partials[kBlockRows * (kMaxHeadSize + kPartialExtra)];
    const Block rows = block(index);
    load_queries(rows, queries);
    for (std::int64_t r = 0; r < rows.rows; ++r)
      clear_partial(totals + r * partial_size(), value_size_);
    for (std::int64_t base = in_.op.first_visible(position(rows.first)) & -kStretch;
         base < end_of_sight(rows.first + rows.rows - 1); base += kStretch) {
      for (std::int64_t first = 0; first < rows.rows; first += tile_rows()) {
        const Block tile = tile_of(rows, first);
        attend(tile, queries + first * d_, base, partials);
        for (std::int64_t r = 0; r < tile.rows; ++r)
          merge_partial(partials + r * partial_size(), value_size_,
                        totals + (first + r) * partial_size());
      }
    }
    for (std::int64_t r = 0; r < rows.rows; ++r)
      finish(rows.kv_head, rows.first + r, totals + r * partial_size());
  }

  /// All blocks, where they are too few to keep the threads busy.
  void attend_few() const {
    if (size_.tokens > 0 && stretches().size() > 1 && wave() > 1) return split_stretches();
    parallel_for(blocks(), grain(), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t index = begin; index < end; ++index) attend_block(index);
    });
  }

 private:
  static constexpr bool kInBytes = std::is_same_v<T, std::int8_t>;

  struct Block {
    std::int64_t kv_head;
    std::int64_t first;
    std::int64_t rows;
  };

  Block block(std::int64_t index) const {
    const std::int64_t first = index % blocks_ * kBlockRows;
    return {index / blocks_, first, std::min(kBlockRows, size_.tokens * sharing_ - first)};
  }
  std::int64_t position(std::int64_t query) const { return rows_.start + query / sharing_; }
  std::int64_t end_of_sight(std::int64_t query) const {
    if (in_.last_seen != nullptr) return in_.last_seen[rows_.first + query / sharing_] + 1;
    if (in_.causal) return position(query) + 1;
    return in_.op.window > 0 ? std::min(position(query) + in_.op.window, size_.tokens)
                             : size_.tokens;
  }
  /// A query's number among all heads of all rows.
  std::int64_t head_index(std::int64_t kv_head, std::int64_t query) const {
    const std::int64_t row = rows_.first + query / sharing_;
    return row * size_.heads + kv_head * sharing_ + query % sharing_;
  }
  T* key_at(std::int64_t kv_head, std::int64_t position, std::int64_t i = 0) const {
    return keys_ + size_.keys().key_index(kv_head, rows_.place_of(position), i);
  }
  T* value_at(std::int64_t kv_head, std::int64_t position, std::int64_t i = 0) const {
    return values_ + size_.values().value_index(kv_head, rows_.place_of(position), i);
  }
  std::int64_t partial_size() const { return value_size_ + kPartialExtra; }

  /// The numbers of the stretches that any query sees.
  Range stretches() const {
    return {in_.op.first_visible(rows_.start) / kStretch,
            ceil_div(rows_.start + size_.tokens, kStretch)};
  }
  /// In bytes, for prefetching: while a stretch's keys are read its values are fetched, and while
  /// those are read, the next stretch's keys.
  static std::uintptr_t distance(const T* from, const T* to) {
    return reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  }
  std::uintptr_t to_next_keys(std::int64_t kv_head, std::int64_t position) const {
    const std::int64_t page = position & -kPageTokens;
    if (page + kStretch >= rows_.start + size_.tokens) return 0;
    return distance(value_at(kv_head, page), key_at(kv_head, page + kStretch));
  }

  /// One key or value as the cache holds it.
  static void narrow(const Tensor& x, std::int64_t index, std::int64_t size, T* out) {
    float buffer[kMaxHeadSize];
    const float* wide = as_floats(x, index * size, size, buffer);
    if constexpr (kInBytes) {
      const std::uint8_t byte = InBytes::byte_for(absmax_of(wide, size));
      const Floats scale = splat(InBytes::scale_of(byte));
      for_each_vector(0, size, [&](std::int64_t i, auto part) HWY_ATTR {
        const Floats steps = hn::Div(part.load(wide + i), scale);
        part.store_bytes(hn::NearestInt(hn::IfThenElseZero(hn::Eq(steps, steps), steps)), out + i);
      });
      out[size] = static_cast<T>(byte);
    } else {
      convert_floats(wide, size, out);
    }
  }

  void append_head(std::int64_t head, std::int64_t token) const {
    const std::int64_t source = (rows_.first + token) * size_.kv_heads + head;
    T key[kMaxHeadSize + InBytes::kScaleBytes];
    narrow(in_.k, source, d_, key);
    T* column = key_at(head, rows_.start + token);
    for (std::int64_t i = 0, count = size_.keys().head_size; i < count; ++i)
      column[i * kPageTokens] = key[i];
    if (in_.v.defined()) narrow(in_.v, source, value_size_, value_at(head, rows_.start + token));
  }

  /// Multiplies the rows' scores or weights with the scales of a cache in bytes. `first_byte` gives
  /// a page's first, and the others are `stride` apart.
  template <class FirstByte>
  void apply_scales(Range range, std::int64_t stride, std::int64_t rows, float* scores,
                    const FirstByte& first_byte) const {
    for (std::int64_t page = range.begin & -kPageTokens; page < range.end; page += kPageTokens) {
      const auto* stored = reinterpret_cast<const std::uint8_t*>(first_byte(page));
      std::uint8_t bytes[kPageTokens];
      for (std::int64_t i = 0; i < kPageTokens; ++i) bytes[i] = stored[i * stride];
      for (std::int64_t i = 0; i < kPageTokens; i += kLanes) {
        const Ints byte = load_widened(bytes + i);
        const Ints bits =
            hn::ShiftLeft<InBytes::kScaleShift>(hn::Add(byte, splat_int(InBytes::kFirstScale)));
        const Floats scale = hn::BitCast(
            df, hn::IfThenElse(hn::Eq(byte, splat_int(255)), bits_of(splat(NAN)), bits));
        for (std::int64_t at = page + i; at < rows * kStretch; at += kStretch)
          hn::Store(hn::Mul(hn::Load(df, scores + at), scale), df, scores + at);
      }
    }
  }

  /// A query's words of `chosen`, from the stretch's first page on.
  const std::int32_t* chosen_by(std::int64_t query, std::int64_t base) const {
    const std::int64_t row = rows_.first + query / sharing_;
    return in_.chosen->template data<std::int32_t>() + row * in_.chosen->shape()[1] +
           base / kPageTokens;
  }

  /// A bit for each page of the stretch, of which a query has chosen a place.
  unsigned pages_chosen(const Block& tile, std::int64_t base, const Range* visible) const {
    unsigned pages = 0;
    for (std::int64_t r = 0; r < tile.rows; ++r) {
      for (std::int64_t page = 0; page * kPageTokens < visible[r].end; ++page)
        pages |= chosen_by(tile.first + r, base)[page] != 0 ? 1U << page : 0;
    }
    return pages;
  }

  /// Makes the scores that are not chosen minus infinity. If none is, it makes them weights of 0,
  /// and gives false.
  HWY_NOINLINE static bool keep_chosen(const std::int32_t* words, Range visible, float* scores) {
    bool has_any = false;
    for (std::int64_t i = visible.begin; i < visible.end; ++i) {
      const bool is_chosen = (words[i / kPageTokens] >> i % kPageTokens & 1) != 0;
      scores[i] = is_chosen ? scores[i] : -HUGE_VALF;
      has_any |= is_chosen;
    }
    if (!has_any) std::fill(scores + visible.begin, scores + visible.end, 0.0F);
    return has_any;
  }

  /// Each longest part of `range` that lies in `pages`.
  static void for_each_part(Range range, unsigned pages, const auto& visit) {
    for (std::int64_t i = range.begin; i < range.end;) {
      const unsigned ahead = pages >> i / kPageTokens;
      const std::int64_t count = (ahead & 1) != 0 ? std::countr_one(ahead) : 1;
      const std::int64_t next = std::min(range.end, (i / kPageTokens + count) * kPageTokens);
      if ((ahead & 1) != 0) visit(Range{i, next});
      i = next;
    }
  }

  /// The scores of whole pages, or pairs of pages if a page is one strip, that cover `range`.
  void score(const Block& tile, const float* queries, std::int64_t base, Range range,
             float* scores) const {
    constexpr std::int64_t kStep = kStrips * kStrip;
    static_assert(kStrips == 1 || kStrip == kPageTokens);
    for (std::int64_t i = range.begin & -kPageTokens;
         i < ceil_div(range.end, kPageTokens) * kPageTokens; i += kStep) {
      const std::int64_t second = kStrips > 1 && i + kStrip < range.end ? kStrip : 0;
      const T* keys = key_at(tile.kv_head, base + i);
      for (std::int64_t r = 0; r < tile.rows; r += kQueryRows) {
        strips_product<T>(std::min<std::int64_t>(kQueryRows, tile.rows - r))(
            {queries + r * d_, d_},
            {keys, kPageTokens, key_at(tile.kv_head, base + i + second) - keys}, d_,
            distance(keys_, values_), false, {scores + r * kStretch + i, kStretch, second});
      }
    }
    if constexpr (kInBytes) {
      apply_scales(range, 1, tile.rows, scores,
                   [&](std::int64_t i) { return key_at(tile.kv_head, base + i, d_); });
    }
  }

  /// The cap on a query's visible scores, and what their distances add.
  HWY_NOINLINE void adjust(std::int64_t kv_head, std::int64_t query, std::int64_t base,
                           Range visible, float* scores) const {
    if (const float cap = in_.op.cap; cap != 0)
      map_range(
          visible.begin, visible.end, scores,
          [&](Floats s) HWY_ATTR { return soft_capped(s, cap); }, scores);
    if (in_.by_distance == nullptr) return;
    const std::int64_t reach = in_.by_distance->shape()[1] / 2;
    const float* middle =
        in_.by_distance->template data<float>() + kv_head * (2 * reach + 1) + reach;
    const std::int64_t own = position(query) - base;
    for (std::int64_t i = visible.begin; i < visible.end; ++i)
      scores[i] += middle[std::clamp(i - own, -reach, reach)];
  }

  void load_queries(const Block& block, float* queries) const {
    for (std::int64_t r = 0; r < block.rows; ++r) {
      read_floats(in_.q, head_index(block.kv_head, block.first + r) * d_, d_, queries + r * d_);
    }
    const Floats scale = splat(in_.op.scale_for(d_));
    for_each_vector(0, block.rows * d_, [&](std::int64_t i, auto part) HWY_ATTR {
      part.store(hn::Mul(part.load(queries + i), scale), queries + i);
    });
  }

  void finish(std::int64_t kv_head, std::int64_t query, float* total) const {
    const std::int64_t head = kv_head * sharing_ + query % sharing_;
    const float sink =
        in_.sinks.defined()
            ? portable::exp(in_.sinks.template data<float>()[head] - total[value_size_])
            : 0;
    const Floats sum = splat(total[value_size_ + 1] + sink);
    for_each_vector(0, value_size_, [&](std::int64_t i, auto part) HWY_ATTR {
      part.store(hn::Div(part.load(total + i), sum), total + i);
    });
    write_floats(total, value_size_, in_.out, head_index(kv_head, query) * value_size_);
  }

  /// `add_values` where the keys serve as values. Each page is transposed first, so the bits are
  /// those that a cache of values would give.
  HWY_NOINLINE void add_keys(std::int64_t kv_head, std::int64_t base, Range range,
                             const float* weights, std::int64_t rows, float* partials) const {
    constexpr std::int64_t kStride = kMaxHeadSize + kLanes;
    HWY_ALIGN float values[kPageTokens * kStride];
    for (std::int64_t i = range.begin; i < range.end;) {
      const std::int64_t page = i & -kPageTokens;
      const std::int64_t next = std::min(range.end, page + kPageTokens);
      transpose_page(key_at(kv_head, base + page), value_size_, {i - page, next - page},
                     {values, kStride});
      for (std::int64_t r = 0; r < rows; r += kQueryRows) {
        multiply_add<float>(std::min<std::int64_t>(kQueryRows, rows - r),
                            {weights + r * kStretch + i, kStretch},
                            {values + (i - page) * kStride, kStride}, value_size_, next - i, 0,
                            {partials + r * partial_size(), partial_size()});
      }
      i = next;
    }
  }

  /// Adds the weighted values of `range`, which counts from `base`, page by page.
  void add_values(std::int64_t kv_head, std::int64_t base, Range range, const float* weights,
                  std::int64_t rows, float* partials) const {
    if (values_ == keys_) return add_keys(kv_head, base, range, weights, rows, partials);
    for (std::int64_t i = range.begin; i < range.end;) {
      const std::int64_t next = std::min(range.end, (i / kPageTokens + 1) * kPageTokens);
      multiply_add<T>(rows, {weights + i, kStretch},
                      {value_at(kv_head, base + i), size_.values().head_size}, value_size_,
                      next - i, to_next_keys(kv_head, base + i), {partials, partial_size()});
      i = next;
    }
  }

  /// The partials of a tile of queries for the stretch that begins at `base`.
  void attend(const Block& tile, const float* queries, std::int64_t base, float* partials) const {
    Range visible[kBlockRows];
    if (tile.rows < 1) __builtin_unreachable();
    for (std::int64_t r = 0; r < tile.rows; ++r) {
      const std::int64_t query = tile.first + r;
      visible[r] = {std::max<std::int64_t>(in_.op.first_visible(position(query)) - base, 0),
                    std::min(end_of_sight(query) - base, kStretch)};
      clear_partial(partials + r * partial_size(), value_size_);
    }
    const Range any{visible[0].begin, visible[tile.rows - 1].end};
    const Range all{visible[tile.rows - 1].begin, visible[0].end};

    HWY_ALIGN float scores[kBlockRows * kStretch];
    if (any.empty()) return;
    // A page that no query has chosen would add only zeros.
    const unsigned pages = in_.chosen != nullptr ? pages_chosen(tile, base, visible) : ~0U;
    if (pages == 0) return;
    for_each_part(any, pages, [&](Range part) { score(tile, queries, base, part, scores); });
    for (std::int64_t r = 0; r < tile.rows; ++r) {
      if (visible[r].empty()) continue;
      if (in_.op.cap != 0 || in_.by_distance != nullptr)
        adjust(tile.kv_head, tile.first + r, base, visible[r], scores + r * kStretch);
      if (in_.chosen != nullptr &&
          !keep_chosen(chosen_by(tile.first + r, base), visible[r], scores + r * kStretch))
        continue;
      weigh(scores + r * kStretch, visible[r], partials + r * partial_size() + value_size_);
    }
    if constexpr (kInBytes) {
      const bool are_keys = values_ == keys_;
      apply_scales(any, are_keys ? 1 : size_.values().head_size, tile.rows, scores,
                   [&](std::int64_t i) {
                     return are_keys ? key_at(tile.kv_head, base + i, d_)
                                     : value_at(tile.kv_head, base + i, value_size_);
                   });
    }
    // What all rows see is done together, and the rest row by row, in order of position. A value
    // that a row must not see is never multiplied, not even by zero: it might be a NaN.
    const auto add = [&](std::int64_t r, std::int64_t rows, Range range) {
      for_each_part(range, pages, [&](Range part) {
        add_values(tile.kv_head, base, part, scores + r * kStretch, rows,
                   partials + r * partial_size());
      });
    };
    const auto alone = [&](std::int64_t r, Range range) { add(r, 1, range); };
    for (std::int64_t r = 0; r < tile.rows; ++r)
      alone(r, all.empty() ? visible[r] : Range{visible[r].begin, all.begin});
    if (all.empty()) return;
    add(0, tile.rows, all);
    for (std::int64_t r = 0; r < tile.rows; ++r) alone(r, {all.end, visible[r].end});
  }

  /// Where keys serve as values, a whole block shares the work of transposing them.
  std::int64_t tile_rows() const { return values_ == keys_ ? kBlockRows : kQueryRows; }
  Block tile_of(const Block& block, std::int64_t row) const {
    return {block.kv_head, block.first + row, std::min(tile_rows(), block.rows - row)};
  }

  std::int64_t grain() const {
    return grain_for(size_.tokens * std::min(rows_.start + size_.tokens, kStretch) * d_);
  }

  /// The scratch memory is a count of finished tasks for each block, and then sets of partials: one
  /// of totals, and one for each stretch of a *wave*.
  std::int64_t queries() const { return size_.tokens * size_.heads; }
  std::int64_t wave() const {
    return (std::ssize(in_.scratch) / queries() - 1) / partial_size() - 1;
  }
  float* partials_of(std::int64_t set, const Block& rows) const {
    const std::int64_t query = rows.kv_head * size_.tokens * sharing_ + rows.first;
    return in_.scratch.data() + queries() + (set * queries() + query) * partial_size();
  }

  /// Adds a wave's partials to a block's totals.
  void merge_wave(const Block& rows, Range wave) const {
    for (std::int64_t r = 0; r < rows.rows; ++r) {
      float* total = partials_of(0, rows) + r * partial_size();
      if (wave.begin == stretches().begin) clear_partial(total, value_size_);
      for (std::int64_t set = 1; set <= wave.size(); ++set)
        merge_partial(partials_of(set, rows) + r * partial_size(), value_size_, total);
      if (wave.end == stretches().end) finish(rows.kv_head, rows.first + r, total);
    }
  }

  /// Few tokens have too few queries to share out, so a task is a block of them and one stretch.
  /// Whoever finishes a block's last task merges its partials, which saves a second round of tasks.
  void split_stretches() const {
    auto* finished = reinterpret_cast<std::int32_t*>(in_.scratch.data());
    for (Range part{0, stretches().begin}; part.end < stretches().end;) {
      part = {part.end, std::min(part.end + wave(), stretches().end)};
      std::fill_n(finished, blocks(), 0);
      parallel_for(blocks() * part.size(), grain(), [&](std::int64_t begin, std::int64_t end) {
        float queries[kBlockRows * kMaxHeadSize];
        for (std::int64_t task = begin; task < end; ++task) {
          const Block rows = block(task / part.size());
          const std::int64_t set = task % part.size();
          load_queries(rows, queries);
          for (std::int64_t r = 0; r < rows.rows; r += tile_rows()) {
            attend(tile_of(rows, r), queries + r * d_, (part.begin + set) * kStretch,
                   partials_of(1 + set, rows) + r * partial_size());
          }
          if (atomics::add(finished + task / part.size(), 1, atomics::Order::acq_rel) ==
              part.size() - 1)
            merge_wave(rows, part);
        }
      });
    }
  }

  const Operands& in_;
  Rows rows_;
  ops::PagedAttention::Extents size_;
  std::int64_t d_;  ///< The size of a query or a key.
  std::int64_t value_size_;
  std::int64_t sharing_;  ///< Query heads per kv head.
  T* keys_;
  T* values_;
  std::int64_t blocks_;  ///< Blocks of queries per kv head.
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
