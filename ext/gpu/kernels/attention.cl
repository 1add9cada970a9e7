// Rotary embeddings, and attention over the paged KV cache of docs/formats.md.

#define PAGE 32
// The largest head is this many times GROUP.
#define HEAD_PARTS 2

KERNEL rope_table(TENSOR(positions), TENSOR(frequencies), TENSOR(out), i64 size, i64 angles) {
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

// A thread per pair of elements.
KERNEL rope(TENSOR(x), TENSOR(table), TENSOR(out), i64 pairs, i64 width, i64 angles) {
  OPEN(x);
  OPEN(table);
  OPEN(out);
  const i64 pair = global_id();
  if (pair >= pairs) return;
  const i64 i = pair / angles * 2 * angles + pair % angles;
  const i64 angle = i / width * 2 * angles + pair % angles;
  const float cosine = load(table, angle);
  const float sine = load(table, angle + angles);
  const float a = load(x, i);
  const float b = load(x, i + angles);
  store(out, i, fma(a, cosine, -b * sine));
  store(out, i + angles, fma(b, cosine, a * sine));
}

DEVICE i64 page_of(i64 position, i64 kv_head, i64 kv_heads, i64 head_size) {
  return (position / PAGE * kv_heads + kv_head) * head_size * PAGE;
}

KERNEL fill_cache(TENSOR(k), TENSOR(v), TENSOR(keys), TENSOR(values), TENSOR(start), i64 size,
                  i64 kv_heads, i64 head_size) {
  OPEN(k);
  OPEN(v);
  OPEN(keys);
  OPEN(values);
  OPEN(start);
  const i64 i = global_id();
  if (i >= size) return;
  const i64 position = load_integer(start, 0) + i / (kv_heads * head_size);
  const i64 page = page_of(position, i / head_size % kv_heads, kv_heads, head_size);
  store(keys, page + i % head_size * PAGE + position % PAGE, load(k, i));
  store(values, page + position % PAGE * head_size + i % head_size, load(v, i));
}

// A group per query head of a token. It takes GROUP positions at a time and keeps a running
// softmax, so no row of scores is ever whole. For the scores a thread is a position, and for the
// sum of values it is an element of the head: both then read adjacent memory.
KERNEL attend(TENSOR(q), TENSOR(keys), TENSOR(values), TENSOR(start), TENSOR(out), i64 heads,
              i64 kv_heads, i64 head_size, i64 window, float scale) {
  OPEN(q);
  OPEN(keys);
  OPEN(values);
  OPEN(start);
  OPEN(out);
  SHARED float query[HEAD_PARTS * GROUP];
  SHARED float weights[GROUP];
  SHARED float room[GROUP];
  const i64 kv_head = group_id() % heads / (heads / kv_heads);
  const i64 end = load_integer(start, 0) + group_id() / heads + 1;
  for (int i = local_id(); i < head_size; i += GROUP)
    query[i] = load(q, group_id() * head_size + i);

  float largest = -INFINITY;
  float total = 0;
  float sums[HEAD_PARTS] = {0};
  for (i64 first = window > 0 && end > window ? end - window : 0; first < end; first += GROUP) {
    group_barrier();
    const i64 position = first + local_id();
    float score = -INFINITY;
    if (position < end) {
      const i64 key = page_of(position, kv_head, kv_heads, head_size) + position % PAGE;
      score = 0;
      for (int i = 0; i < head_size; ++i) score = fma(query[i], load(keys, key + i * PAGE), score);
      score *= scale;
    }
    const float raised = max_or_nan(largest, group_max(room, score));
    const float fade = exp(largest - raised);
    largest = raised;
    weights[local_id()] = exp(score - largest);
    total = total * fade + group_sum(room, weights[local_id()]);

    for (int part = 0; part < HEAD_PARTS; ++part) {
      const int i = part * GROUP + local_id();
      float sum = 0;
      for (i64 p = first; i < head_size && p < least(first + GROUP, end); ++p) {
        const i64 value = page_of(p, kv_head, kv_heads, head_size) + p % PAGE * head_size;
        sum = fma(weights[p - first], load(values, value + i), sum);
      }
      sums[part] = fma(sums[part], fade, sum);
    }
  }
  for (int part = 0; part < HEAD_PARTS; ++part) {
    const int i = part * GROUP + local_id();
    if (i < head_size) store(out, group_id() * head_size + i, sums[part] / total);
  }
}
