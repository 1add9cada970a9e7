// What surrounds the products of a mixture of experts. Those are in products.cl.

// How many experts come before this one: a NaN is the best score, and of equals the earlier.
DEVICE i64 rank_of(GLOBAL const float* scores, i64 all, i64 expert) {
  const float own = scores[expert];
  i64 rank = 0;
  for (i64 i = 0; i < all; ++i) {
    const bool tied = scores[i] == own || (isnan(scores[i]) && isnan(own));
    rank += tied ? i < expert : scores[i] > own || isnan(scores[i]);
  }
  return rank;
}

// A group per row, and a thread per expert.
KERNEL(choose_experts, (TENSOR(scores), TENSOR(factors), TENSOR(experts), TENSOR(weights), i64 all,
                        i64 slots, i64 renormalize)) {
  OPEN(scores);
  OPEN(factors);
  OPEN(experts);
  OPEN(weights);
  SHARED(float, room, GROUP);
  GLOBAL const float* row = AS(float, scores) + group_id() * all;
  float best = -INFINITY;
  for (i64 i = local_id(); i < all; i += GROUP) best = max_or_nan(best, row[i]);
  best = group_max(room, best);
  float total = 0;
  for (i64 i = local_id(); i < all; i += GROUP) {
    if (!renormalize || rank_of(row, all, i) < slots) total += exp(row[i] - best);
  }
  total = group_sum(room, total);
  for (i64 i = local_id(); i < all; i += GROUP) {
    const i64 rank = rank_of(row, all, i);
    if (rank >= slots) continue;
    const float factor = factors.dtype == kAbsent ? 1.0f : load(factors, i);
    AS(i32, experts)[group_id() * slots + rank] = (i32)i;
    store(weights, group_id() * slots + rank, exp(row[i] - best) / total * factor);
  }
}

// A thread per output.
KERNEL(mix_experts, (TENSOR(y), TENSOR(weights), TENSOR(out), i64 size, i64 slots, i64 width)) {
  OPEN(y);
  OPEN(weights);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  float sum = 0;
  for (i64 slot = i / width * slots; slot < (i / width + 1) * slots; ++slot)
    sum = fma(load(weights, slot), load(y, slot * width + i % width), sum);
  store(out, i, sum);
}
