// A step of Adam with 8-bit state, in one pass. A group takes one block of the state.

#define STATE_BLOCK 256
#define PER_THREAD (STATE_BLOCK / GROUP)

// The host has the same struct, and works it out in double.
typedef struct {
  float beta1, rest1, unbias1;  // β, 1 - β, and 1 / (1 - βᵗ).
  float beta2, rest2, unbias2;
  float eps, lr, shrink, gnorm_scale;
  i32 skip_zeros;
} AdamStep;

KERNEL(write_zero, (TENSOR(out))) {
  OPEN(out);
  if (global_id() == 0) store(out, 0, 0);
}

// `scratch` holds the two codebooks, sorted.
KERNEL(adam_8bit,
       (TENSOR(grad), TENSOR(param), TENSOR(state1), TENSOR(state2), TENSOR(absmax1),
        TENSOR(absmax2), TENSOR(code1), TENSOR(code2), TENSOR(scratch), i64 size, AdamStep adam)) {
  OPEN(grad);
  OPEN(param);
  OPEN(state1);
  OPEN(state2);
  OPEN(absmax1);
  OPEN(absmax2);
  OPEN(code1);
  OPEN(code2);
  OPEN(scratch);
  SHARED(float, room, GROUP);
  const i64 first = group_id() * STATE_BLOCK + local_id();

  float m[PER_THREAD] = {0};
  float v[PER_THREAD] = {0};
  float largest_m = 0;
  float largest_v = 0;
  float smallest_entry = 1;
  for (int j = 0; j < PER_THREAD; ++j) {
    const float entry = load(code2, j * GROUP + local_id());
    if (entry > 0 && entry < smallest_entry) smallest_entry = entry;
    const i64 i = first + j * GROUP;
    if (i >= size) continue;
    m[j] = load(code1, state1.data[i]) * load(absmax1, group_id());
    v[j] = load(code2, state2.data[i]) * load(absmax2, group_id());
    if (!adam.skip_zeros || load(grad, i) != 0) {
      const float g = adam.gnorm_scale * load(grad, i);
      m[j] = fma(adam.beta1, m[j], adam.rest1 * g);
      v[j] = fma(adam.beta2, v[j], adam.rest2 * g * g);
      const float update = m[j] * adam.unbias1 / (sqrt(v[j] * adam.unbias2) + adam.eps);
      store(param, i, fma(load(param, i), adam.shrink, -adam.lr * update));
    }
    // Eight bits cannot hold a NaN or an infinity, and as an absmax it would spoil the block.
    if (!isfinite(m[j] + v[j])) {
      store(param, i, NAN);
      m[j] = v[j] = 0;
    }
    largest_m = fmax(largest_m, fabs(m[j]));
    largest_v = fmax(largest_v, fabs(v[j]));
  }
  largest_m = group_max(room, largest_m);
  largest_v = group_max(room, largest_v);
  // A second moment that is rounded to zero would make the next update m / eps.
  const float lowest_v = -group_max(room, -smallest_entry) * largest_v;

  GLOBAL const SortedCodebook* books = AS(SortedCodebook, scratch);
  for (int j = 0; j < PER_THREAD; ++j) {
    const i64 i = first + j * GROUP;
    if (i >= size) continue;
    state1.data[i] = nearest_code(books, m[j], largest_m);
    state2.data[i] = nearest_code(books + 1, v[j] > 0 ? fmax(v[j], lowest_v) : v[j], largest_v);
  }
  if (local_id() == 0) {
    store(absmax1, group_id(), largest_m);
    store(absmax2, group_id(), largest_v);
  }
}
