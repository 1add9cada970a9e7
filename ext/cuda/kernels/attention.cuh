// Attention over the paged KV cache on tensor cores. Queries, keys, values and the softmax's
// weights are f16, and all sums are f32. The rows of an `mma` are the heads that share keys, token
// by token.
//
// A query meets its context in one order, however the tokens are batched. Runs of four pages are
// dealt out in turn to SPLITS *splits*, from position 0 on. A split keeps a running softmax over
// its pages, and the splits are then folded in order. A page that a query does not see changes none
// of its bits, so it does not matter which pages the other queries of its block need.

static_assert(kPagePositions == PAGE);
constexpr int kRunPages = 4;

// The pages that some tokens see, in the order in which they are summed.
struct Pages {
  int first, last;

  // From the oldest position that the first token sees, to the newest that the last one does.
  DEVICE Pages(int oldest, int newest) : first(oldest / PAGE), last(newest / PAGE) {}

  static DEVICE int split_of(int page) { return page / kRunPages % SPLITS; }
  // Negative if the split has none.
  DEVICE int first_in(int split) const {
    const int run = first / kRunPages + ((split - first / kRunPages) & (SPLITS - 1));
    return run * kRunPages <= last ? max(run * kRunPages, first) : -1;
  }
  // In every `step`th split from this one on.
  DEVICE int first_from(int split, int step) const {
    while (split < SPLITS && first_in(split) < 0) split += step;
    return split < SPLITS ? first_in(split) : -1;
  }
  DEVICE int after(int page, int step) const {
    const int next = page + 1 + ((page + 1) % kRunPages == 0 ? (SPLITS - 1) * kRunPages : 0);
    return next <= last ? next : first_from(split_of(page) + step, step);
  }
};

DEVICE int oldest_visible(int position, const Heads& size) {
  return size.window > 0 && position >= size.window ? position - (int)size.window + 1 : 0;
}

// A softmax over a part of the context. Scores are to the base 2, and a weight is
// 2^(score - largest) · kFullWeight, which keeps small ones in the range of f16.
constexpr float kLog2e = 1.44269504f;
constexpr float kFullWeight = 0x1p14f;

struct Softmax {
  float largest = -3e38f, weight = 0;

  struct Shares {
    float own, added;
    DEVICE float operator()(float sum, float more) const { return fma(sum, own, more * added); }
  };
  // Gives how the two parts' sums of values add up.
  DEVICE Shares fold(const Softmax& part) {
    const float both = fmaxf(largest, part.largest);
    const Shares shares{exp2f(largest - both), exp2f(part.largest - both)};
    *this = {both, shares(weight, part.weight)};
    return shares;
  }
  // What turns the sums into the output. A sink is one more score.
  DEVICE float inverse(Tensor sinks, int head) const {
    const bool has_sink = sinks.dtype != kAbsent;
    return 1 /
           (weight + (has_sink ? exp2f(load(sinks, head) * kLog2e - largest) * kFullWeight : 0));
  }
};

// Folding in a part with nothing in it turns -0 into 0, so this always does.
DEVICE float output_of(float sum, float inverse) { return sum * inverse + 0.0f; }

// The consecutive rows of one sequence that a block takes. A tile begins at each multiple of
// `most`, and one more where each sequence begins, so the grid depends on the batch's shape alone.
struct Tokens {
  int first, count = 0;

  DEVICE Tokens(const i32* sequences, int rows, int most, int tile) {
    const auto count_below = [&](int sequence, int from, int to) {
      int found = 0;
      for (int i = from + lane_id(); i < to; i += kWarp) found += sequences[i] < sequence;
      return sum_of_lanes(found);
    };
    const int sequence = tile - (rows - 1) / most;
    first = sequence <= 0 ? tile * most : count_below(sequence, 0, rows);
    if (sequence > 0 && (first == rows || first % most == 0 || sequences[first] != sequence))
      return;
    count = count_below(sequences[first] + 1, first, min(rows, first - first % most + most));
  }
};

// A page in shared memory: its keys, and the block's columns of its values.
struct PageRoom {
  u16 *keys, *values;

  DEVICE PageRoom(int head_size, int stage)
      : keys((u16*)(shared_memory + 2 * kBlockQueries * head_size + stage * page_room(head_size))),
        values(keys + head_size * kKeyStride) {}

  // Eight elements from `first` on. In bytes, element i has its scale at scales + i · step.
  template <int kDtype>
  static DEVICE void fetch_eight(u16* to, Tensor cache, i64 first, i64 scales, int step) {
    if (kDtype == kF16) return start_copy(to, AS(u16, cache) + first);
    // A byte has 7 bits and its scale 4, so f16 holds their product.
    const auto two = [&](int i) {
      return round_to_halves(
          AS(i8, cache)[first + i] * scale_in_byte(cache.data[scales + i * step]),
          AS(i8, cache)[first + i + 1] * scale_in_byte(cache.data[scales + (i + 1) * step]));
    };
    *(uint4*)to = {two(0), two(2), two(4), two(6)};
  }

  template <int kDtype>
  DEVICE void fetch(const Context& c, int page, int head_size, int first_column,
                    int columns) const {
    const i64 start = page_of(&c, page * PAGE);
    for (int i = 8 * threadIdx.x; i < head_size * PAGE; i += 8 * GROUP) {
      fetch_eight<kDtype>(keys + i / PAGE * kKeyStride + i % PAGE, c.keys, start + i,
                          start + head_size * PAGE + i % PAGE, 1);
    }
    const int column = 8 * threadIdx.x % kBlockColumns;
    for (int position = 8 * threadIdx.x / kBlockColumns; column < columns && position < PAGE;
         position += 8 * GROUP / kBlockColumns) {
      const i64 value = start + position * c.line;
      fetch_eight<kDtype>(values + position * kValueStride + column, c.values,
                          value + first_column + column, value + head_size, 0);
    }
    end_batch_of_copies();
  }
};

// A lane's part of a warp's 16 queries: those of its rows g and g + 8.
struct Attended {
  Softmax softmax[2];
  float sums[kBlockColumns / 8][4] = {};

  // Turns scores into weights, as the first operand of two `mma`. `sees(half, i)` says whether row
  // g + 8 · half sees position i of the page.
  template <class Sees>
  DEVICE void weigh(float (&scores)[4][4], float scale, const Sees& sees, u32 (&weights)[2][4]) {
    UNROLLED
    for (int half = 0; half < 2; ++half) {
      float own[8];
      float largest = softmax[half].largest;
      UNROLLED
      for (int i = 0; i < 8; ++i) {
        const bool seen = sees(half, i / 2 * 8 + 2 * lane_t() + i % 2);
        own[i] = seen ? scores[i / 2][2 * half + i % 2] * scale : -INFINITY;
        largest = fmaxf(largest, own[i]);
      }
      largest = max_of_lanes(largest, 2);
      const float decay = exp2f(softmax[half].largest - largest);
      float weight = softmax[half].weight * decay;
      UNROLLED
      for (int i = 0; i < 8; ++i) weight += own[i] = exp2f(own[i] - largest) * kFullWeight;
      softmax[half] = {largest, weight};
      UNROLLED
      for (int i = 0; i < 4; ++i)
        weights[i / 2][i % 2 * 2 + half] = round_to_halves(own[2 * i], own[2 * i + 1]);
      UNROLLED
      for (int i = 0; i < kBlockColumns / 4; ++i) sums[i / 2][2 * half + i % 2] *= decay;
    }
  }

  // Zero times an infinity is NaN, and a page holds anything where it has not been written. So such
  // values are taken out of `b0` and `b1`, and spoil only the sums of the queries that see them.
  static DEVICE void screen(float (&sums)[4], const u32 (&seen)[4], u32& b0, u32& b1) {
    const auto flags_of = [](u32 two) { return ((two & 0x7C007C00) + 0x04000400) & 0x80008000; };
    float counts[4] = {};
    mma(counts, seen, flags_of(b0) >> 1, flags_of(b1) >> 1);
    UNROLLED
    for (int i = 0; i < 4; ++i) sums[i] = counts[i] > 0 ? NAN : sums[i];
    b0 &= ~((flags_of(b0) >> 15) * 0xFFFF);
    b1 &= ~((flags_of(b1) >> 15) * 0xFFFF);
  }

  template <class Sees>
  DEVICE void add_page(const uint4* queries, const PageRoom& page, int head_size, int columns,
                       float scale, bool all_is_seen, const Sees& sees) {
    float scores[4][4] = {};
#pragma unroll 2
    for (int step = 0; step < head_size / 16; ++step) {
      const uint4 q = queries[step * GROUP];
      UNROLLED
      for (int i = 0; i < 2; ++i) {
        const uint4 b = load_square(page.keys + 16 * step * kKeyStride + 16 * i, kKeyStride);
        mma(scores[2 * i], {q.x, q.y, q.z, q.w}, b.x, b.y);
        mma(scores[2 * i + 1], {q.x, q.y, q.z, q.w}, b.z, b.w);
      }
    }
    u32 weights[2][4];
    weigh(scores, scale, [&](int half, int i) { return all_is_seen || sees(half, i); }, weights);

    UNROLLED
    for (int step = 0; step < 2; ++step) {
      u32 seen[4] = {};
      UNROLLED
      for (int i = 0; i < 4 && !all_is_seen; ++i) {
        const int position = 16 * step + i / 2 * 8 + 2 * lane_t();
        seen[i] = round_to_halves(sees(i % 2, position), sees(i % 2, position + 1));
      }
      UNROLLED
      for (int i = 0; i < kBlockColumns / 8; i += 2) {
        if (8 * i >= columns) break;
        uint4 b = load_square(page.values + 16 * step * kValueStride + 8 * i, kValueStride);
        if (!all_is_seen) {
          screen(sums[i], seen, b.x, b.y);
          screen(sums[i + 1], seen, b.z, b.w);
        }
        mma(sums[i], weights[step], b.x, b.y);
        mma(sums[i + 1], weights[step], b.z, b.w);
      }
    }
  }

  // Until then, each lane has the weight of its own positions.
  DEVICE void end_split() {
    UNROLLED
    for (int half = 0; half < 2; ++half)
      softmax[half].weight = sum_of_lanes(softmax[half].weight, 1, 2);
  }

  DEVICE void fold(const Attended& split) {
    UNROLLED
    for (int half = 0; half < 2; ++half) {
      const Softmax::Shares shares = softmax[half].fold(split.softmax[half]);
      UNROLLED
      for (int i = 0; i < kBlockColumns / 4; ++i) {
        float& sum = sums[i / 2][2 * half + i % 2];
        sum = shares(sum, split.sums[i / 2][2 * half + i % 2]);
      }
    }
  }

  // Calls `visit(column, sum)` for the lane's sums of one query.
  template <class Visitor>
  DEVICE void for_each_sum(int half, int columns, const Visitor& visit) const {
    UNROLLED
    for (int i = 0; i < kBlockColumns / 4; ++i) {
      if (i / 2 * 8 < columns)
        visit(i / 2 * 8 + 2 * lane_t() + i % 2, sums[i / 2][2 * half + i % 2]);
    }
  }
};

// The blocks go by tile of tokens, from the last, and then by kv head, columns and way. With one
// way a block folds all splits itself. With more, they share the splits, and leave them in
// `partials`. q and the output are in f32.
#define ATTENTION(name, kDtype)                                                            \
  OWN_KERNEL(name, GROUP, 2, TENSOR(q), TENSOR(rotation), CONTEXT, TENSOR(partials),       \
             TENSOR(sinks), TENSOR(out), i64 rows, i64 ways) {                             \
    q_dtype = kF32;                                                                        \
    OPEN(q);                                                                               \
    OPEN(rotation);                                                                        \
    OPEN(partials);                                                                        \
    OPEN(sinks);                                                                           \
    OPEN(out);                                                                             \
    OPEN_CACHE(cache);                                                                     \
    attend_tile<kDtype>(q, rotation, cache, partials, {sinks, out}, (int)rows, (int)ways); \
  }

template <int kDtype>
DEVICE void attend_tile(Tensor q, Tensor rotation, const Cache& cache, Tensor partials,
                        const Results& results, int rows, int ways) {
  const Heads& size = cache.size;
  const int head_size = (int)size.head_size, heads = (int)size.heads;
  const int sharing = heads / (int)size.kv_heads;
  const int across = (head_size + kBlockColumns - 1) / kBlockColumns;
  const u32 place = (gridDim.x - 1 - blockIdx.x) / ways;
  const int first_column = place % across * kBlockColumns;
  const int columns = min(kBlockColumns, head_size - first_column);
  const int kv_head = place / across % (int)size.kv_heads;
  const Tokens tokens(AS(i32, cache.sequences), rows, kBlockQueries / sharing,
                      place / across / (int)size.kv_heads);
  if (tokens.count == 0) return;
  const Context context = context_of(&cache, tokens.first, kv_head);
  const int start = (int)context.position, newest = start + tokens.count - 1;
  const i32* last_seen = AS(i32, cache.last_seen) + tokens.first;
  const Pages pages(oldest_visible(start, size), last_seen[tokens.count - 1]);
  int page = pages.first_from(blockIdx.x % ways, ways);
  if (page < 0) return;
  PageRoom(head_size, 0).fetch<kDtype>(context, page, head_size, first_column, columns);

  // The lanes past the block's last query repeat that one, and write nothing.
  const int count = tokens.count * sharing;
  const auto number_of = [](int half) { return 16 * warp_id() + 8 * half + lane_g(); };
  const bool has_queries = 16 * warp_id() < count;
  int oldest[2], last[2], query[2];
  uint4* queries = (uint4*)shared_memory + threadIdx.x;
  UNROLLED
  for (int half = 0; half < 2; ++half) {
    const int own = min(number_of(half), count - 1);
    oldest[half] = oldest_visible(start + own / sharing, size);
    last[half] = last_seen[own / sharing];
    query[half] = (tokens.first + own / sharing) * heads + kv_head * sharing + own % sharing;
  }
#pragma unroll 2
  for (int step = 0; has_queries && step < head_size / 16; ++step) {
    const auto two = [&](int half, int i) {
      const Head head = head_of(q, rotation, query[half], heads, head_size);
      i += 16 * step + 2 * lane_t();
      return round_to_halves(element_of(&head, i), element_of(&head, i + 1));
    };
    queries[step * GROUP] = {two(0, 0), two(1, 0), two(0, 8), two(1, 8)};
  }

  Attended all, split;
#pragma unroll 1
  for (int stage = 0, next; page >= 0; page = next, stage ^= 1) {
    wait_for_copies<0>();
    __syncthreads();
    next = pages.after(page, ways);
    if (next >= 0)
      PageRoom(head_size, stage ^ 1).fetch<kDtype>(context, next, head_size, first_column, columns);
    if (!has_queries) continue;
    const int first = page * PAGE;
    split.add_page(
        queries, PageRoom(head_size, stage), head_size, columns, size.scale * kLog2e,
        first >= oldest_visible(newest, size) && first + PAGE - 1 <= (int)context.last_seen,
        [&](int half, int i) { return first + i <= last[half] && first + i >= oldest[half]; });
    if (next >= 0 && Pages::split_of(next) == Pages::split_of(page)) continue;
    split.end_split();
    if (ways == 1) all.fold(split);
    UNROLLED
    for (int half = 0; half < 2; ++half) {
      if (ways == 1 || number_of(half) >= count) continue;
      float* to = partial_at(partials, query[half], Pages::split_of(page), head_size);
      if (first_column == 0 && lane_t() == 0) *(Softmax*)to = split.softmax[half];
      split.for_each_sum(half, columns, [&](int i, float sum) { to[2 + first_column + i] = sum; });
    }
    split = {};
  }

  UNROLLED
  for (int half = 0; half < 2; ++half) {
    if (ways != 1 || number_of(half) >= count) continue;
    const float inverse = all.softmax[half].inverse(results.sinks, query[half] % heads);
    float* to = AS(float, results.out) + (i64)query[half] * head_size + first_column;
    all.for_each_sum(half, columns, [&](int i, float sum) { to[i] = output_of(sum, inverse); });
  }
}

ATTENTION(attend_tile_f16, kF16)
ATTENTION(attend_tile_i8, kI8)

// A block for each query.
KERNEL(fold_splits, (CONTEXT, TENSOR(partials), TENSOR(sinks), TENSOR(out))) {
  OPEN(positions);
  OPEN(last_seen);
  OPEN(partials);
  OPEN(sinks);
  OPEN(out);
  const u32 row = blockIdx.x / (u32)size.heads;
  const Pages pages(oldest_visible(AS(i32, positions)[row], size), AS(i32, last_seen)[row]);
  for (int column = threadIdx.x; column < size.head_size; column += GROUP) {
    Softmax all;
    float sum = 0;
    // In batches, so that the loads overlap.
    for (int first = 0; first < SPLITS; first += 8) {
      Softmax parts[8];
      float sums[8] = {};
      UNROLLED
      for (int i = 0; i < 8; ++i) {
        if (pages.first_in(first + i) < 0) continue;
        const float* from = partial_at(partials, blockIdx.x, first + i, size.head_size);
        parts[i] = *(const Softmax*)from;
        sums[i] = from[2 + column];
      }
      UNROLLED
      for (int i = 0; i < 8; ++i) sum = all.fold(parts[i])(sum, sums[i]);
    }
    AS(float, out)
    [blockIdx.x * size.head_size + column] =
        output_of(sum, all.inverse(sinks, blockIdx.x % (u32)size.heads));
  }
}
