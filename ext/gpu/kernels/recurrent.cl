// Layers with a state, as in anybit/ops/recurrent.hpp. A thread takes the rows in order, and has
// the same elements of every cell to itself, so none waits for another's state.

// The state that a row reads, which is null for zeros, and the one that it writes.
typedef struct {
  GLOBAL const float* before;
  GLOBAL float* after;
} Step;

#define CELLS TENSOR(cells), TENSOR(from), TENSOR(to), i64 rows, i64 cell_size
#define OPEN_CELLS \
  OPEN(cells);     \
  OPEN(from);      \
  OPEN(to)

DEVICE Step step_of(Tensor cells, Tensor from, Tensor to, i64 cell_size, i64 row) {
  const i64 read = AS(i32, from)[row];
  const Step step = {read < 0 ? (GLOBAL float*)0 : AS(float, cells) + read * cell_size,
                     AS(float, cells) + AS(i32, to)[row] * cell_size};
  return step;
}

DEVICE float state_before(Step step, i64 i) { return step.before ? step.before[i] : 0.0f; }

// A thread per column.
KERNEL(causal_conv, (TENSOR(x), TENSOR(weight), CELLS, TENSOR(out), i64 taps, i64 width)) {
  OPEN(x);
  OPEN(weight);
  OPEN_CELLS;
  OPEN(out);
  const i64 i = global_id();
  for (i64 row = 0; i < width && row < rows; ++row) {
    const Step step = step_of(cells, from, to, cell_size, row);
    float sum = 0;
    for (i64 tap = 0; tap < taps; ++tap) {
      const float value =
          tap + 1 < taps ? state_before(step, tap * width + i) : load(x, row * width + i);
      sum = fma(value, load(weight, tap * width + i), sum);
      if (tap > 0) step.after[(tap - 1) * width + i] = value;
    }
    store(out, row * width + i, sum);
  }
}

DEVICE float length_of(LOCAL float* room, GLOBAL const float* vector, i64 size) {
  float squares = 0;
  for (i64 i = local_id(); i < size; i += GROUP) squares = fma(vector[i], vector[i], squares);
  return sqrt(group_sum(room, squares) + 1e-6f);
}

DEVICE float softplus(float x) { return fmax(x, 0.0f) + log1p(exp(-fabs(x))); }
DEVICE float decay_of(float speed, float log_rate) { return exp(-exp(log_rate) * softplus(speed)); }

// A group takes TEAM columns of one head's state, and its teams share the rows of that state.
KERNEL(delta_rule, (TENSOR(qkv), TENSOR(a), TENSOR(b), TENSOR(log_rates), TENSOR(bias), CELLS,
                    TENSOR(out), i64 key_heads, i64 heads, i64 key_size, i64 value_size)) {
  OPEN(qkv);
  OPEN(a);
  OPEN(b);
  OPEN(log_rates);
  OPEN(bias);
  OPEN_CELLS;
  OPEN(out);
  SHARED(float, room, GROUP);
  const int team = local_id() / TEAM;
  const i64 head = group_id() % heads;
  const i64 column = group_id() / heads * TEAM + local_id() % TEAM;
  const i64 keys = column < value_size ? key_size : 0;
  const i64 first = head * key_size * value_size + column;
  const i64 all_keys = key_heads * key_size;

  for (i64 row = 0; row < rows; ++row) {
    const Step step = step_of(cells, from, to, cell_size, row);
    GLOBAL const float* line = AS(float, qkv) + row * (2 * all_keys + heads * value_size);
    GLOBAL const float* q = line + head / (heads / key_heads) * key_size;
    GLOBAL const float* k = q + all_keys;
    const float q_length = length_of(room, q, key_size);
    const float k_length = length_of(room, k, key_size);
    const float decay =
        decay_of(load(a, row * heads + head) + load(bias, head), load(log_rates, head));

    float recalled = 0;
    for (i64 i = team; i < keys; i += TEAMS)
      recalled = fma(k[i], state_before(step, first + i * value_size), recalled);
    recalled = sum_over_teams(room, recalled) * decay / k_length;
    const float value = line[2 * all_keys + head * value_size + least(column, value_size - 1)];
    const float change = (value - recalled) * sigmoid(load(b, row * heads + head)) / k_length;

    float sum = 0;
    for (i64 i = team; i < keys; i += TEAMS) {
      const float state = fma(k[i], change, decay * state_before(step, first + i * value_size));
      step.after[first + i * value_size] = state;
      sum = fma(q[i], state, sum);
    }
    sum = sum_over_teams(room, sum) / (q_length * sqrt((float)key_size));
    if (team == 0 && column < value_size)
      store(out, (row * heads + head) * value_size + column, sum);
  }
}

// Its work is shared out as the delta rule's is.
KERNEL(selective_scan, (TENSOR(xbc), TENSOR(steps), TENSOR(log_rates), TENSOR(bias), TENSOR(skips),
                        CELLS, TENSOR(out), i64 groups, i64 heads, i64 state_size, i64 head_size)) {
  OPEN(xbc);
  OPEN(steps);
  OPEN(log_rates);
  OPEN(bias);
  OPEN(skips);
  OPEN_CELLS;
  OPEN(out);
  SHARED(float, room, GROUP);
  const int team = local_id() / TEAM;
  const i64 head = group_id() % heads;
  const i64 column = group_id() / heads * TEAM + local_id() % TEAM;
  const i64 lines = column < head_size ? state_size : 0;
  const i64 first = head * state_size * head_size + column;

  for (i64 row = 0; row < rows; ++row) {
    const Step step = step_of(cells, from, to, cell_size, row);
    GLOBAL const float* line = AS(float, xbc) + row * (heads * head_size + 2 * groups * state_size);
    GLOBAL const float* b = line + heads * head_size + head / (heads / groups) * state_size;
    GLOBAL const float* c = b + groups * state_size;
    const float speed = load(steps, row * heads + head) + load(bias, head);
    const float decay = decay_of(speed, load(log_rates, head));
    const float x = line[head * head_size + least(column, head_size - 1)];
    const float change = x * softplus(speed);

    float sum = 0;
    for (i64 i = team; i < lines; i += TEAMS) {
      const float state = fma(b[i], change, decay * state_before(step, first + i * head_size));
      step.after[first + i * head_size] = state;
      sum = fma(c[i], state, sum);
    }
    sum = fma(load(skips, head), x, sum_over_teams(room, sum));
    if (team == 0 && column < head_size) store(out, (row * heads + head) * head_size + column, sum);
  }
}
