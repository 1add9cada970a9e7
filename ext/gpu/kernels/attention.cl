// Rotary embeddings, and attention over the paged KV cache of docs/formats.md.

#define PAGE 32
#define LARGEST_HEAD 256

KERNEL(rope_table, (TENSOR(positions), TENSOR(frequencies), TENSOR(out), i64 size, i64 angles)) {
  OPEN(positions);
  OPEN(frequencies);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  const i64 token = i / angles;
  const float angle = (float)load_integer(positions, token) * load(frequencies, i % angles);
  store(out, i + token * angles, cos(angle));
  store(out, i + (token + 1) * angles, sin(angle));
}

// One head of x[rows, heads · size], which its row of `rope_table` turns if there is a table.
typedef struct {
  Tensor x;
  i64 first;
  int size;
  GLOBAL const float* cosines;
} Head;

// `index` counts through the heads of all rows.
DEVICE Head head_of(Tensor x, Tensor table, i64 index, i64 heads, i64 size) {
  const Head head = {
      x, index * size, (int)size,
      table.dtype == kAbsent ? (GLOBAL float*)0 : AS(float, table) + index / heads * size};
  return head;
}

DEVICE float element_of(const Head* head, int i) {
  const float own = load(head->x, head->first + i);
  if (!head->cosines) return own;
  const int angles = head->size / 2;
  const int angle = i < angles ? i : i - angles;
  const float other = load(head->x, head->first + (i < angles ? i + angles : angle));
  return fma(own, head->cosines[angle],
             (i < angles ? -other : other) * head->cosines[angles + angle]);
}

// A thread per element.
KERNEL(rope, (TENSOR(x), TENSOR(table), TENSOR(out), i64 size, i64 heads, i64 head_size)) {
  OPEN(x);
  OPEN(table);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  const Head head = head_of(x, table, i / head_size, heads, head_size);
  store(out, i, element_of(&head, (int)(i % head_size)));
}

// The host has the same struct.
typedef struct {
  i64 heads, kv_heads, head_size;
  i64 table_width;
  i64 window;
  float scale, cap;
} Heads;

// Where the keys and values of one row's sequence are, for one kv head.
typedef struct {
  Tensor keys, values;
  i64 position, last_seen;
  GLOBAL const i32* pages;
  i64 kv_head, kv_heads;
  int line;  // The elements of a key or a value, with the scale that follows one in bytes.
  GLOBAL const u32* chosen;  // The row's words, or null.
} Context;

typedef struct {
  Tensor keys, values, positions, last_seen, sequences, table;
  Heads size;
} Cache;

#define CONTEXT                                                                          \
  TENSOR(keys), TENSOR(values), TENSOR(positions), TENSOR(last_seen), TENSOR(sequences), \
      TENSOR(table), Heads size
#define OPEN_CACHE(name) \
  OPEN(keys);            \
  OPEN(values);          \
  OPEN(positions);       \
  OPEN(last_seen);       \
  OPEN(sequences);       \
  OPEN(table);           \
  const Cache name = {keys, values, positions, last_seen, sequences, table, size}
#define OPEN_CONTEXT(name, row, kv_head) \
  OPEN_CACHE(cache);                     \
  Context name = context_of(&cache, row, kv_head)

DEVICE Context context_of(const Cache* c, i64 row, i64 kv_head) {
  const Context context = {c->keys,
                           c->values,
                           AS(i32, c->positions)[row],
                           AS(i32, c->last_seen)[row],
                           AS(i32, c->table) + AS(i32, c->sequences)[row] * c->size.table_width,
                           kv_head,
                           c->size.kv_heads,
                           (int)c->size.head_size + (c->keys.dtype == kI8),
                           (GLOBAL u32*)0};
  return context;
}

DEVICE i64 page_of(const Context* c, i64 position) {
  const i64 page = c->pages[position / PAGE];
  return (page * c->kv_heads + c->kv_head) * c->line * PAGE;
}

// The scale of a key or a value in bytes, as `KvBytes` has it.
#define FIRST_SCALE ((127 - 22) << 3)
DEVICE float scale_in_byte(u32 byte) {
  return byte == 255 ? NAN : float_from_bits((FIRST_SCALE + byte) << 20);
}

// Element i of the head goes to cache[to + i · step].
DEVICE void write_line(const Head* head, Tensor cache, i64 to, int step, LOCAL float* room) {
  const int measured = cache.dtype == kI8 ? head->size : 0;
  float largest = 0;
  for (int i = local_id(); i < measured; i += GROUP)
    largest = max_or_nan(largest, fabs(element_of(head, i)));
  const i64 bits = bits_from_float(group_max(room, largest) / 127);
  const u32 byte = (u32)least(greatest(ceil_div(bits, 1 << 20) - FIRST_SCALE, 0), 255);
  if (cache.dtype == kI8 && local_id() == 0) cache.data[to + head->size * step] = (u8)byte;
  for (int i = local_id(); i < head->size; i += GROUP) {
    if (cache.dtype == kI8) {
      const float steps = element_of(head, i) / scale_in_byte(byte);
      AS(i8, cache)[to + i * step] = (i8)(isnan(steps) ? 0.0f : rint(steps));
    } else {
      store(cache, to + i * step, element_of(head, i));
    }
  }
}

// A group for each key, and one for each value.
KERNEL(fill_cache, (TENSOR(k), TENSOR(v), TENSOR(rotation), CONTEXT)) {
  const bool is_key = group_id() % 2 == 0;
  if (!is_key) rotation_dtype = kAbsent;
  OPEN(k);
  OPEN(v);
  OPEN(rotation);
  const i64 index = group_id() / 2;
  OPEN_CONTEXT(c, index / size.kv_heads, index % size.kv_heads);
  SHARED(float, room, GROUP);
  const Head head = head_of(is_key ? k : v, rotation, index, size.kv_heads, size.head_size);
  const i64 to = page_of(&c, c.position) + c.position % PAGE * (is_key ? 1 : c.line);
  write_line(&head, is_key ? keys : values, to, is_key ? PAGE : 1, room);
}

// A query meets its context in *blocks* of GROUP positions. The blocks are dealt out to SPLITS
// *splits* in turn. A split merges its blocks in order, and then the splits are merged in order. So
// the bits are the same whether one group does all that, or each split has its own.
#define SPLITS 32
// The elements of a head that each thread of a team holds.
#define OWNED (LARGEST_HEAD / TEAM)

// Attention over a part of the context: the sums are of exp(score - largest).
typedef struct {
  float largest, total;
  float sums[OWNED];
} Partial;

DEVICE Partial nothing_seen(void) {
  const Partial nothing = {-3e38f, 0, {0}};
  return nothing;
}

DEVICE void merge(Partial* all, const Partial* more) {
  const float largest = max_or_nan(all->largest, more->largest);
  const float old_share = exp(all->largest - largest);
  const float new_share = exp(more->largest - largest);
  all->largest = largest;
  all->total = fma(all->total, old_share, more->total * new_share);
  UNROLLED
  for (int j = 0; j < OWNED; ++j)
    all->sums[j] = fma(all->sums[j], old_share, more->sums[j] * new_share);
}

DEVICE i64 first_visible(const Context* c, i64 window) {
  return window > 0 ? greatest(c->position - window + 1, 0) : 0;
}

DEVICE int count_splits(const Context* c, i64 window) {
  return (int)least(SPLITS, c->last_seen / GROUP - first_visible(c, window) / GROUP + 1);
}

DEVICE float cached(Tensor cache, i64 i) {
  return cache.dtype == kI8 ? (float)AS(i8, cache)[i] : load(cache, i);
}

// A group's local memory. It takes TEAMS query heads, since they read the same keys and values.
typedef struct {
  float queries[LARGEST_HEAD][TEAMS];
  float weights[GROUP][TEAMS];
  float sums[TEAMS][LARGEST_HEAD];
  float room[GROUP];
} __attribute__((aligned(16))) Desk;

// A thread is a position, since the keys of neighbouring positions are adjacent.
DEVICE void score_block(const Context* c, const Heads* size, i64 position, bool visible,
                        LOCAL Desk* desk) {
  const int length = visible ? (int)size->head_size : 0;
  const i64 key = visible ? page_of(c, position) + position % PAGE : 0;
  float scores[TEAMS] = {0};
  _Pragma("unroll 16") for (int i = 0; i < length; ++i) {
    const float element = cached(c->keys, key + i * PAGE);
    UNROLLED
    for (int h = 0; h < TEAMS; ++h) scores[h] = fma(desk->queries[i][h], element, scores[h]);
  }
  float scale = size->scale;
  if (visible && c->keys.dtype == kI8) scale *= scale_in_byte(c->keys.data[key + length * PAGE]);
  UNROLLED
  for (int h = 0; h < TEAMS; ++h) {
    const float score = scores[h] * scale;
    desk->weights[local_id()][h] = !visible         ? -INFINITY
                                   : size->cap == 0 ? score
                                                    : size->cap * tanh(score / size->cap);
  }
}

// Now a thread is an element, since those of a value are adjacent. If a head has too few for all
// threads, they take the block's pages in turns, and each turn has a part of `sums` to itself.
DEVICE void weigh_values(const Context* c, int head_size, i64 block, int first, int end, int turns,
                         LOCAL Desk* desk) {
  const int threads = GROUP / turns;
  const int turn = local_id() / threads;
  for (int i = local_id() % threads; i < head_size; i += threads) {
    float sums[TEAMS] = {0};
    for (int page = turn * PAGE; page < end; page += turns * PAGE) {
      const int from = first > page ? first : page;
      const bool is_skipped = c->chosen && c->chosen[(block + page) / PAGE] == 0;
      const int to = is_skipped ? from : end < page + PAGE ? end : page + PAGE;
      const i64 values = from < to ? page_of(c, block + page) : 0;
      _Pragma("unroll 16") for (int p = from; p < to; ++p) {
        const i64 value = values + (p - page) * c->line;
        float element = cached(c->values, value + i);
        if (c->values.dtype == kI8) element *= scale_in_byte(c->values.data[value + head_size]);
        UNROLLED
        for (int h = 0; h < TEAMS; ++h) sums[h] = fma(desk->weights[p][h], element, sums[h]);
      }
    }
    UNROLLED
    for (int h = 0; h < TEAMS; ++h) desk->sums[h][turn * threads + i] = sums[h];
  }
}

// Each team gets the result for its own head.
DEVICE Partial attend_block(const Context* c, const Heads* size, i64 block, LOCAL Desk* desk) {
  const int head = local_id() / TEAM;
  const int lane = local_id() % TEAM;
  const int head_size = (int)size->head_size;
  const int first = (int)greatest(first_visible(c, size->window) - block, 0);
  const int end = (int)least(c->last_seen + 1 - block, GROUP);
  group_barrier();
  const i64 position = block + local_id();
  const bool visible = local_id() >= first && local_id() < end &&
                       (!c->chosen || (c->chosen[position / PAGE] >> position % PAGE & 1) != 0);
  score_block(c, size, position, visible, desk);
  group_barrier();

  Partial seen = nothing_seen();
  for (int p = lane; p < GROUP; p += TEAM)
    seen.largest = max_or_nan(seen.largest, desk->weights[p][head]);
  seen.largest = team_max(desk->room, seen.largest);
  for (int p = lane; p < GROUP; p += TEAM)
    seen.total += desk->weights[p][head] = exp(desk->weights[p][head] - seen.largest);
  seen.total = team_sum(desk->room, seen.total);
  group_barrier();

  const int turns = head_size <= GROUP / 2 ? 2 : 1;
  weigh_values(c, head_size, block, first, end, turns, desk);
  group_barrier();
  UNROLLED
  for (int j = 0; j < OWNED; ++j) {
    const int i = j * TEAM + lane;
    if (i < head_size)
      seen.sums[j] = desk->sums[head][i] + (turns == 2 ? desk->sums[head][GROUP / 2 + i] : 0.0f);
  }
  return seen;
}

// Where the results go. A head's sink, if there are any, is one more score.
typedef struct {
  Tensor sinks, out;
} Results;

DEVICE void store_head(const Results* to, i64 query, const Heads* size, const Partial* all) {
  float total = all->total;
  if (to->sinks.dtype != kAbsent)
    total += exp(load(to->sinks, (u32)query % (u32)size->heads) - all->largest);
  UNROLLED
  for (int j = 0; j < OWNED; ++j) {
    const int i = j * TEAM + local_id() % TEAM;
    if (i < size->head_size) store(to->out, query * size->head_size + i, all->sums[j] / total);
  }
}

// In `partials`, a split is its `largest`, its `total`, and then a head of sums.
DEVICE GLOBAL float* partial_at(Tensor partials, i64 query, int split, i64 head_size) {
  return AS(float, partials) + (query * SPLITS + split) * (2 + head_size);
}

// `query` is that of the caller's team, or negative if it has none. With `own_split`, the group
// takes that one and leaves it in `partials`. If it is negative, the group takes all.
DEVICE void attend(Tensor q, Tensor rotation, const Context* c, const Heads* size, i64 query,
                   int own_split, Tensor partials, const Results* results, LOCAL Desk* desk) {
  const int lane = local_id() % TEAM;
  const int splits = count_splits(c, size->window);
  const int first = own_split < 0 ? 0 : own_split;
  const int end = own_split < 0 || own_split >= splits ? splits : own_split + 1;
  const Head head = head_of(q, rotation, query, size->heads, size->head_size);
  for (int i = lane; first < end && i < size->head_size; i += TEAM)
    desk->queries[i][local_id() / TEAM] = query < 0 ? 0.0f : element_of(&head, i);

  Partial all = nothing_seen();
  Partial part = nothing_seen();
  for (int split = first; split < end; ++split) {
    part = nothing_seen();
    for (i64 block = (first_visible(c, size->window) / GROUP + split) * GROUP;
         block <= c->last_seen; block += SPLITS * GROUP) {
      const Partial seen = attend_block(c, size, block, desk);
      merge(&part, &seen);
    }
    merge(&all, &part);
  }
  if (query < 0 || first >= end) return;
  if (own_split < 0) {
    store_head(results, query, size, &all);
    return;
  }
  GLOBAL float* to = partial_at(partials, query, own_split, size->head_size);
  if (lane < 2) to[lane] = lane == 0 ? part.largest : part.total;
  UNROLLED
  for (int j = 0; j < OWNED; ++j) {
    if (j * TEAM + lane < size->head_size) to[2 + j * TEAM + lane] = part.sums[j];
  }
}

// The groups go by row, kv head, *crew* of TEAMS query heads, and split. `splits` is 1 or SPLITS.
// The cache's dtype is a constant, so that loads can overlap.
#define ATTEND_KERNEL(name, cache_dtype)                                                           \
  KERNEL(name, (TENSOR(q), TENSOR(rotation), TENSOR(chosen), CONTEXT, TENSOR(partials),            \
                TENSOR(sinks), TENSOR(out), i64 splits)) {                                         \
    OPEN(q);                                                                                       \
    OPEN(rotation);                                                                                \
    OPEN(partials);                                                                                \
    OPEN(sinks);                                                                                   \
    OPEN(out);                                                                                     \
    const Results results = {sinks, out};                                                          \
    SHARED(Desk, desk, 1);                                                                         \
    const u32 sharers = (u32)size.heads / (u32)size.kv_heads;                                      \
    const u32 crews = (sharers + TEAMS - 1) / TEAMS;                                               \
    const u32 crew = (u32)group_id() / (u32)splits;                                                \
    const u32 member = crew % crews * TEAMS + local_id() / TEAM;                                   \
    OPEN_CONTEXT(c, crew / crews / (u32)size.kv_heads, crew / crews % (u32)size.kv_heads);         \
    OPEN(chosen);                                                                                  \
    if (chosen.dtype != kAbsent)                                                                   \
      c.chosen = AS(u32, chosen) + crew / crews / (u32)size.kv_heads * size.table_width;           \
    c.keys.dtype = c.values.dtype = cache_dtype;                                                   \
    attend(q, rotation, &c, &size, member < sharers ? (i64)(crew / crews) * sharers + member : -1, \
           splits == 1 ? -1 : (int)(group_id() % SPLITS), partials, &results, desk);               \
  }

ATTEND_KERNEL(attend_f32, kF32)
ATTEND_KERNEL(attend_f16, kF16)
ATTEND_KERNEL(attend_bf16, kBf16)
ATTEND_KERNEL(attend_i8, kI8)

// A team per query head.
KERNEL(merge_splits, (CONTEXT, TENSOR(partials), TENSOR(sinks), TENSOR(out), i64 queries)) {
  OPEN(partials);
  OPEN(sinks);
  OPEN(out);
  const Results results = {sinks, out};
  const i64 query = global_id() / TEAM;
  if (query >= queries) return;
  OPEN_CONTEXT(c, (u32)query / (u32)size.heads, 0);
  const int splits = count_splits(&c, size.window);
  Partial all = nothing_seen();
  _Pragma("unroll 4") for (int split = 0; split < splits; ++split) {
    GLOBAL const float* from = partial_at(partials, query, split, size.head_size);
    Partial part = {from[0], from[1], {0}};
    UNROLLED
    for (int j = 0; j < OWNED; ++j) {
      const int i = j * TEAM + local_id() % TEAM;
      if (i < size.head_size) part.sums[j] = from[2 + i];
    }
    merge(&all, &part);
  }
  store_head(&results, query, &size, &all);
}

// An encoder's attention. A group per query head, which meets its sequence a block at a time.
KERNEL(self_attention, (TENSOR(q), TENSOR(k), TENSOR(v), TENSOR(sequences), TENSOR(by_distance),
                        TENSOR(out), i64 rows, i64 heads, i64 head_size, i64 window, i64 reach)) {
  OPEN(by_distance);
  OPEN(q);
  OPEN(k);
  OPEN(v);
  OPEN(sequences);
  OPEN(out);
  SHARED(float, room, GROUP);
  GLOBAL const i32* sequence = AS(i32, sequences);
  const i64 row = group_id() / heads;
  i64 first = row;
  i64 end = row;
  while (first > greatest(row - window + 1, 0) && sequence[first - 1] == sequence[row]) --first;
  while (end < least(row + window, rows) && sequence[end] == sequence[row]) ++end;

  const i64 width = heads * head_size;
  const i64 left = group_id() % heads * head_size;
  Partial all = nothing_seen();
  for (i64 block = first; block < end; block += GROUP) {
    const i64 count = least(GROUP, end - block);
    float score = local_id() < count ? 0.0f : -INFINITY;
    for (i64 i = left; local_id() < count && i < left + head_size; ++i)
      score = fma(load(q, row * width + i), load(k, (block + local_id()) * width + i), score);
    score /= sqrt((float)head_size);
    const i64 distance = least(greatest(block + local_id() - row, -reach), reach);
    if (by_distance.dtype != kAbsent)
      score += load(by_distance, group_id() % heads * (2 * reach + 1) + reach + distance);

    Partial seen = nothing_seen();
    seen.largest = group_max(room, score);
    seen.total = group_sum(room, exp(score - seen.largest));
    share(room, exp(score - seen.largest));
    UNROLLED
    for (int j = 0; j < LARGEST_HEAD / GROUP; ++j) {
      const int i = j * GROUP + local_id();
      for (i64 p = 0; i < head_size && p < count; ++p)
        seen.sums[j] = fma(room[p], load(v, (block + p) * width + left + i), seen.sums[j]);
    }
    merge(&all, &seen);
  }
  UNROLLED
  for (int j = 0; j < LARGEST_HEAD / GROUP; ++j) {
    const int i = j * GROUP + local_id();
    if (i < head_size) store(out, row * width + left + i, all.sums[j] / all.total);
  }
}
