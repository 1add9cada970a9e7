// Attention in tiles: a block of queries that share a kv head, against a stretch of positions.
//
// Keys are stored transposed, so scores and weighted values both come from one small kernel in
// which a lane is an output and nothing is summed across lanes. Stretches lie at fixed positions;
// each gives a partial result on its own, and the partials are merged in order. A query thus gets
// the same bits in a batch as alone, where its stretches are spread over the threads instead.
#include <algorithm>
#include <cmath>

#include "anybit/core/atomics.hpp"
#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/attention.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kStretch = 256;
constexpr int kTileRows = 6;
constexpr std::int64_t kBlockRows = std::int64_t{4} * kTileRows;
/// Bounds the buffers on the stack. Larger heads fall back to the next backend.
constexpr std::int64_t kMaxHeadSize = 256;
constexpr std::int64_t kStrip = 2 * kLanes;
using ops::kPageTokens;

/// A partial result is a row of floats: Σ weight · value, then the largest score, then Σ weight.
constexpr std::int64_t kPartialExtra = 2;

/// c[r][0, kStrip) (+)= Σⱼ a[r][j] · b[j][0, kStrip), for kRows rows.
template <int kRows, class T>
HWY_NOINLINE void multiply_strip(const float* a, std::int64_t a_stride, const T* b,
                                 std::int64_t b_stride, std::int64_t count, bool add, float* c,
                                 std::int64_t c_stride) {
  Floats left[kRows];
  Floats right[kRows];
  ANYBIT_UNROLL(6)
  for (int r = 0; r < kRows; ++r) {
    left[r] = add ? load_floats(c + r * c_stride) : hn::Zero(df);
    right[r] = add ? load_floats(c + r * c_stride + kLanes) : hn::Zero(df);
  }
  ANYBIT_UNROLL(2)
  for (std::int64_t j = 0; j < count; ++j, b += b_stride) {
    const Floats b_left = load_floats(b);
    const Floats b_right = load_floats(b + kLanes);
    ANYBIT_UNROLL(6)
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(a[r * a_stride + j]);
      left[r] = hn::MulAdd(factor, b_left, left[r]);
      right[r] = hn::MulAdd(factor, b_right, right[r]);
    }
  }
  ANYBIT_UNROLL(6)
  for (int r = 0; r < kRows; ++r) {
    store_floats(left[r], c + r * c_stride);
    store_floats(right[r], c + r * c_stride + kLanes);
  }
}

/// The same for up to kTileRows rows of any width.
template <class T>
void multiply(std::int64_t rows, const float* a, std::int64_t a_stride, const T* b,
              std::int64_t width, std::int64_t count, bool add, float* c, std::int64_t c_stride) {
  static constexpr std::array kStrips{multiply_strip<1, T>, multiply_strip<2, T>,
                                      multiply_strip<3, T>, multiply_strip<4, T>,
                                      multiply_strip<5, T>, multiply_strip<6, T>};
  std::int64_t done = 0;
  for (; done + kStrip <= width; done += kStrip) {
    kStrips[static_cast<std::size_t>(rows - 1)](a, a_stride, b + done, width, count, add, c + done,
                                                c_stride);
  }
  for (std::int64_t r = 0; done < width && r < rows; ++r) {
    for_each_vector(done, width, [&](std::int64_t i, auto part) HWY_ATTR {
      Floats sum = add ? part.load(c + r * c_stride + i) : hn::Zero(df);
      for (std::int64_t j = 0; j < count; ++j) {
        sum = hn::MulAdd(splat(a[r * a_stride + j]), part.load(b + j * width + i), sum);
      }
      part.store(sum, c + r * c_stride + i);
    });
  }
}

struct Range {
  std::int64_t begin;
  std::int64_t end;
  bool empty() const { return begin >= end; }
};

/// Turns the visible scores of a stretch into weights, and writes the partial's two extras.
void weigh(float* scores, Range visible, float* extras) {
  const Range padded{visible.begin & -kLanes, ceil_div(visible.end, kLanes) * kLanes};
  std::fill(scores + padded.begin, scores + visible.begin, -HUGE_VALF);
  std::fill(scores + visible.end, scores + padded.end, -HUGE_VALF);
  Floats largest = splat(-HUGE_VALF);
  for (std::int64_t i = padded.begin; i < padded.end; i += kLanes) {
    largest = hn::Max(largest, hn::Load(df, scores + i));
  }
  extras[0] = max_of_lanes(largest);
  const Floats shift = splat(extras[0]);
  Floats sum = hn::Zero(df);
  for (std::int64_t i = padded.begin; i < padded.end; i += kLanes) {
    const Floats weight = exp_of_negative(hn::Sub(hn::Load(df, scores + i), shift));
    hn::Store(weight, df, scores + i);
    sum = hn::Add(sum, weight);
  }
  extras[1] = sum_of_lanes(sum);
}

void clear_partial(float* partial, std::int64_t d) {
  std::fill_n(partial, d + kPartialExtra, 0.0F);
  partial[d] = -HUGE_VALF;
}

void merge_partial(const float* next, std::int64_t d, float* total) {
  if (next[d + 1] == 0) return;  // The query sees nothing of that stretch.
  const bool rises = next[d] > total[d];
  const float fade = std::exp(-std::fabs(next[d] - total[d]));
  const float keep = rises ? fade : 1;
  const float take = rises ? 1 : fade;
  for_each_vector(0, d, [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats kept = hn::Mul(part.load(total + i), splat(keep));
    part.store(hn::MulAdd(part.load(next + i), splat(take), kept), total + i);
  });
  total[d] = rises ? next[d] : total[d];
  total[d + 1] = total[d + 1] * keep + next[d + 1] * take;
}

/// One call of the op, on a cache of T. The queries of a kv head are numbered token by token.
template <class T>
class Call {
 public:
  Call(const ops::Attention& op, In<ops::Attention> in, const Tensor& out, std::byte* scratch)
      : op_(op),
        in_(in),
        out_(out),
        scratch_(scratch),
        size_(ops::Attention::extents(in.q.shape(), in.key_cache.shape())),
        d_(size_.head_size),
        sharing_(size_.heads / size_.kv_heads),
        start_(*in.start.data<std::int32_t>()),
        keys_(in.key_cache.data<T>()),
        values_(in.value_cache.data<T>()),
        blocks_(ceil_div(size_.tokens * sharing_, kBlockRows)) {}

  void run() const {
    parallel_for(size_.tokens, kPageTokens, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t token = begin; token < end; ++token) append(token);
    });
    size_.tokens == 1 ? split_stretches() : split_queries();
  }

 private:
  struct Block {
    std::int64_t kv_head;
    std::int64_t first;
    std::int64_t rows;
  };

  Block block(std::int64_t index) const {
    const std::int64_t first = index % blocks_ * kBlockRows;
    return {index / blocks_, first, std::min(kBlockRows, size_.tokens * sharing_ - first)};
  }
  std::int64_t position(std::int64_t query) const { return start_ + query / sharing_; }
  /// Where a query is in q and in the output.
  std::int64_t offset(std::int64_t kv_head, std::int64_t query) const {
    return (query / sharing_ * size_.heads + kv_head * sharing_ + query % sharing_) * d_;
  }
  std::int64_t partial_size() const { return d_ + kPartialExtra; }

  void append(std::int64_t token) const {
    for (std::int64_t head = 0; head < size_.kv_heads; ++head) {
      const std::int64_t source = (token * size_.kv_heads + head) * d_;
      float wide[kMaxHeadSize];
      T key[kMaxHeadSize];
      read_floats(in_.k, source, d_, wide);
      convert_floats(wide, d_, key);
      T* column = keys_ + size_.key_index(head, start_ + token, 0);
      for (std::int64_t i = 0; i < d_; ++i) column[i * kPageTokens] = key[i];
      read_floats(in_.v, source, d_, wide);
      convert_floats(wide, d_, values_ + size_.value_index(head, start_ + token, 0));
    }
  }

  void load_queries(const Block& block, float* queries) const {
    for (std::int64_t r = 0; r < block.rows; ++r) {
      read_floats(in_.q, offset(block.kv_head, block.first + r), d_, queries + r * d_);
    }
    const Floats scale = splat(op_.scale_for(d_));
    for_each_vector(0, block.rows * d_, [&](std::int64_t i, auto part) HWY_ATTR {
      part.store(hn::Mul(part.load(queries + i), scale), queries + i);
    });
  }

  void finish(std::int64_t kv_head, std::int64_t query, float* total) const {
    const Floats sum = splat(total[d_ + 1]);
    for_each_vector(0, d_, [&](std::int64_t i, auto part) HWY_ATTR {
      part.store(hn::Div(part.load(total + i), sum), total + i);
    });
    write_floats(total, d_, out_, offset(kv_head, query));
  }

  /// Adds the weighted values of `range`, which counts from `base`, page by page.
  void add_values(std::int64_t kv_head, std::int64_t base, Range range, const float* weights,
                  std::int64_t rows, float* partials) const {
    for (std::int64_t i = range.begin; i < range.end;) {
      const std::int64_t next = std::min(range.end, (i / kPageTokens + 1) * kPageTokens);
      multiply(rows, weights + i, kStretch, values_ + size_.value_index(kv_head, base + i, 0), d_,
               next - i, true, partials, partial_size());
      i = next;
    }
  }

  /// The partials of up to kTileRows queries for the stretch that begins at `base`.
  void attend(const Block& tile, const float* queries, std::int64_t base, float* partials) const {
    Range visible[kTileRows] = {};
    for (std::int64_t r = 0; r < tile.rows; ++r) {
      const std::int64_t own = position(tile.first + r);
      visible[r] = {std::max<std::int64_t>(op_.first_visible(own) - base, 0),
                    std::min(own + 1 - base, kStretch)};
      clear_partial(partials + r * partial_size(), d_);
    }
    const Range any{visible[0].begin, visible[tile.rows - 1].end};
    const Range all{visible[tile.rows - 1].begin, visible[0].end};

    HWY_ALIGN float scores[kTileRows * kStretch];
    for (std::int64_t i = any.begin & -kPageTokens; i < any.end; i += kPageTokens) {
      multiply(tile.rows, queries, d_, keys_ + size_.page_offset(tile.kv_head, base + i),
               kPageTokens, d_, false, scores + i, kStretch);
    }
    // What all rows see is done together, and the rest row by row, in order of position. A value
    // that a row must not see is never multiplied, not even by zero: it might be a NaN.
    const auto alone = [&](std::int64_t r, Range range) {
      add_values(tile.kv_head, base, range, scores + r * kStretch, 1,
                 partials + r * partial_size());
    };
    for (std::int64_t r = 0; r < tile.rows; ++r) {
      if (visible[r].empty()) continue;
      weigh(scores + r * kStretch, visible[r], partials + r * partial_size() + d_);
      alone(r, all.empty() ? visible[r] : Range{visible[r].begin, all.begin});
    }
    if (all.empty()) return;
    add_values(tile.kv_head, base, all, scores, tile.rows, partials);
    for (std::int64_t r = 0; r < tile.rows; ++r) alone(r, {all.end, visible[r].end});
  }

  static Block tile_of(const Block& block, std::int64_t row) {
    return {block.kv_head, block.first + row, std::min<std::int64_t>(kTileRows, block.rows - row)};
  }

  /// Many tokens: a task is a block of queries, which reuses each stretch while it is in cache.
  void split_queries() const {
    parallel_for(size_.kv_heads * blocks_, 1, [&](std::int64_t begin, std::int64_t end) {
      float queries[kBlockRows * kMaxHeadSize];
      float totals[kBlockRows * (kMaxHeadSize + kPartialExtra)];
      float partials[kTileRows * (kMaxHeadSize + kPartialExtra)];
      for (std::int64_t task = begin; task < end; ++task) {
        const Block rows = block(task);
        load_queries(rows, queries);
        for (std::int64_t r = 0; r < rows.rows; ++r) clear_partial(totals + r * partial_size(), d_);
        for (std::int64_t base = op_.first_visible(position(rows.first)) & -kStretch;
             base <= position(rows.first + rows.rows - 1); base += kStretch) {
          for (std::int64_t r = 0; r < rows.rows; ++r) {
            if (r % kTileRows == 0) attend(tile_of(rows, r), queries + r * d_, base, partials);
            merge_partial(partials + r % kTileRows * partial_size(), d_,
                          totals + r * partial_size());
          }
        }
        for (std::int64_t r = 0; r < rows.rows; ++r) {
          finish(rows.kv_head, rows.first + r, totals + r * partial_size());
        }
      }
    });
  }

  /// One token has too few queries to share out, so a task is a block of them and one stretch.
  /// Whoever finishes a block's last task merges its partials, which saves a second round of tasks.
  void split_stretches() const {
    const std::int64_t first = op_.first_visible(start_) / kStretch;
    const std::int64_t stretches = start_ / kStretch + 1 - first;
    const std::int64_t blocks = size_.kv_heads * blocks_;
    // The scratch memory is a count of finished tasks for each block, and then the partials.
    auto* finished = reinterpret_cast<std::int32_t*>(scratch_);
    std::fill_n(finished, blocks, 0);
    const auto partial = [&](std::int64_t stretch, const Block& rows, std::int64_t row) {
      const std::int64_t head = rows.kv_head * sharing_ + rows.first + row;
      return reinterpret_cast<float*>(scratch_) + size_.heads +
             (stretch * size_.heads + head) * partial_size();
    };
    const auto merge = [&](const Block& rows) {
      float total[kMaxHeadSize + kPartialExtra];
      for (std::int64_t r = 0; r < rows.rows; ++r) {
        clear_partial(total, d_);
        for (std::int64_t stretch = 0; stretch < stretches; ++stretch)
          merge_partial(partial(stretch, rows, r), d_, total);
        finish(rows.kv_head, rows.first + r, total);
      }
    };
    const auto tasks = [&](std::int64_t begin, std::int64_t end) {
      float queries[kBlockRows * kMaxHeadSize];
      for (std::int64_t task = begin; task < end; ++task) {
        const Block rows = block(task % blocks);
        const std::int64_t stretch = task / blocks;
        load_queries(rows, queries);
        for (std::int64_t r = 0; r < rows.rows; r += kTileRows) {
          attend(tile_of(rows, r), queries + r * d_, (first + stretch) * kStretch,
                 partial(stretch, rows, r));
        }
        if (atomics::add(finished + task % blocks, 1, atomics::Order::acq_rel) == stretches - 1)
          merge(rows);
      }
    };
    parallel_for(blocks * stretches, grain_for(std::min(start_, kStretch) * d_), tasks);
  }

  const ops::Attention& op_;
  In<ops::Attention> in_;
  const Tensor& out_;
  std::byte* scratch_;
  ops::Attention::Extents size_;
  std::int64_t d_;
  std::int64_t sharing_;  ///< Query heads per kv head.
  std::int64_t start_;
  T* keys_;
  T* values_;
  std::int64_t blocks_;  ///< Blocks of queries per kv head.
};

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const ops::Attention& op, const KernelRequest& request) : op_(op) {
    const auto in = ops::named_types<ops::Attention>(request.inputs);
    const auto size = ops::Attention::extents(in.q.shape(), in.key_cache.shape());
    const std::int64_t stretches =
        ceil_div(ops::KvLayout::capacity(in.key_cache.shape()), kStretch);
    const std::int64_t per_head = 1 + stretches * (size.head_size + kPartialExtra);
    scratch_bytes_ = static_cast<std::size_t>(size.heads * per_head) * sizeof(float);
  }

  std::size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(const KernelArgs& args) const override {
    const auto in = ops::named_inputs<ops::Attention>(args.inputs);
    visit_floating(in.key_cache.dtype(),
                   [&]<class T>(T) { Call<T>(op_, in, args.outputs.front(), args.scratch).run(); });
  }

 private:
  ops::Attention op_;
  std::size_t scratch_bytes_ = 0;
};

std::unique_ptr<Kernel> attention(const ops::Attention& op, const KernelRequest& request) {
  return std::make_unique<AttentionKernel>(op, request);
}

bool head_fits(const ir::Node& /*node*/, InputTypes inputs) {
  const Shape& keys = ops::named_types<ops::Attention>(inputs).key_cache.shape();
  return ops::KvLayout::of_keys(keys).head_size <= kMaxHeadSize;
}

}  // namespace

void add_attention(KernelTable& table) { table.add(attention).supports = head_fits; }

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_attention)
}
#endif
