// What surrounds the products of a mixture of experts. Those are in products.cl.

// A NaN is the best score, and of equals the earlier comes first.
DEVICE bool comes_before(float score, i64 number, float other, i64 other_number) {
  const bool tied = score == other || (isnan(score) && isnan(other));
  return tied ? number < other_number : score > other || isnan(score);
}

DEVICE float sum_of_best_two(GLOBAL const float* scores, i64 count) {
  float best = -INFINITY;
  float second = -INFINITY;
  for (i64 i = 0; i < count; ++i) {
    const bool leads = comes_before(scores[i], 1, best, 0);
    second = leads ? best : comes_before(scores[i], 1, second, 0) ? scores[i] : second;
    best = leads ? scores[i] : best;
  }
  return best + second;
}

// A row's scores. `out_of_choice` has a bit for each group of `size` experts that is not among the
// best.
typedef struct {
  GLOBAL const float* scores;
  i64 all;
  u32 size;
  u64 out_of_choice;
} Choice;

DEVICE float score_of(const Choice* c, i64 expert) {
  const bool is_out = c->out_of_choice && (c->out_of_choice >> (u32)expert / c->size & 1);
  return is_out ? -INFINITY : c->scores[expert];
}

// How many experts come before this one.
DEVICE i64 rank_of(const Choice* c, i64 expert) {
  const float own = score_of(c, expert);
  i64 rank = 0;
  for (i64 i = 0; i < c->all; ++i) rank += comes_before(score_of(c, i), i, own, expert);
  return rank;
}

DEVICE float share_of(const Choice* c, Tensor shares, i64 expert, float best) {
  return shares.dtype == kAbsent ? exp(score_of(c, expert) - best)
                                 : load(shares, group_id() * c->all + expert);
}

// A work-group per row, and a thread per expert.
KERNEL(choose_experts,
       (TENSOR(scores), TENSOR(factors), TENSOR(shares), TENSOR(experts), TENSOR(weights), i64 all,
        i64 slots, i64 renormalize, float eps, i64 groups, i64 best_groups)) {
  OPEN(scores);
  OPEN(factors);
  OPEN(shares);
  OPEN(experts);
  OPEN(weights);
  SHARED(float, room, GROUP);
  Choice c = {AS(float, scores) + group_id() * all, all, (u32)(all / greatest(groups, 1)), 0};
  share(room, local_id() < groups ? sum_of_best_two(c.scores + local_id() * c.size, c.size) : 0.0f);
  for (int group = 0; group < groups; ++group) {
    int rank = 0;
    for (int i = 0; i < groups; ++i) rank += comes_before(room[i], i, room[group], group);
    c.out_of_choice |= (u64)(rank >= best_groups) << group;
  }
  group_barrier();

  float best = -INFINITY;
  for (i64 i = local_id(); i < all; i += GROUP) best = max_or_nan(best, score_of(&c, i));
  best = group_max(room, best);
  float total = 0;
  for (i64 i = local_id(); i < all; i += GROUP) {
    if (!renormalize || rank_of(&c, i) < slots) total += share_of(&c, shares, i, best);
  }
  total = group_sum(room, total);
  if (shares.dtype != kAbsent) total = renormalize ? total + eps : 1.0f;
  for (i64 i = local_id(); i < all; i += GROUP) {
    const i64 rank = rank_of(&c, i);
    if (rank >= slots) continue;
    const float factor = factors.dtype == kAbsent ? 1.0f : load(factors, i);
    AS(i32, experts)[group_id() * slots + rank] = (i32)i;
    store(weights, group_id() * slots + rank, share_of(&c, shares, i, best) / total * factor);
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
