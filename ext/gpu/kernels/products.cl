// x times a matrix of weights in float32. The weights are decoded in registers and never expanded,
// and an output is summed in the same order whatever the other rows are.

// The most rows of x that a thread holds sums for, so that each weight serves them all.
#define ROWS 8

// What follows a product: out = function(sum + bias) · gate + residual. The gate may be `out`.
typedef struct {
  Tensor bias, gate, residual, out;
  i64 function;
} Ending;

#define ENDING TENSOR(bias), TENSOR(gate), TENSOR(residual), TENSOR(out), i64 function
#define OPEN_ENDING(name) \
  OPEN(bias);             \
  OPEN(gate);             \
  OPEN(residual);         \
  OPEN(out);              \
  const Ending name = {bias, gate, residual, out, function}

// Output `i`, which is that of row `line` of the weights.
DEVICE void finish(const Ending* end, i64 i, i64 line, float sum) {
  float value = activate(end->function, sum + load_or_zero(end->bias, line));
  if (end->gate.dtype != kAbsent) value *= load(end->gate, i);
  if (end->residual.dtype != kAbsent) value += load(end->residual, i);
  store(end->out, i, value);
}

// Each thread of a team takes a run of a weights' row, so together they take a *stripe*. x is first
// padded to whole stripes, and ordered so that those threads read adjacent memory there too:
//
//   place    0 1 2 3   4  5  6  7   ...  128 129 130 131  ...
//   column   0 1 2 3  16 17 18 19   ...    4   5   6   7  ...
#define STRIPE (TEAM * RUN)

// `parts` groups share a row.
KERNEL(spread_rows, (NORMED, TENSOR(spread), i64 parts)) {
  OPEN_NORMED(row, group_id() / parts);
  OPEN(spread);
  const i64 stripes = ceil_div(width, STRIPE);
  for (i64 stripe = group_id() % parts; stripe < stripes; stripe += parts) {
    const i64 column = stripe * STRIPE + local_id() % TEAM * RUN + local_id() / TEAM * 4;
    const i64 place = (group_id() / parts * stripes + stripe) * STRIPE + 4 * local_id();
    UNROLLED
    for (int j = 0; j < 4; ++j)
      AS(float, spread)[place + j] = column + j < width ? normed_at(&row, column + j) : 0.0f;
  }
}

// The most rows of the weights that a team takes.
#define LINES 4

// The host has the same struct. The weights are a stack of `count` experts' matrices, from number
// `first` on, and so many rows of the output share a row of x. A plain product has one expert.
typedef struct {
  i64 first, count, sharing;
} Stack;

// x · Wᵀ. A team takes `lines` rows of W for `height` rows of the output; both are constants. With
// `experts`, which names each row's, the height is 1. Its threads' sums meet in `room`, whose
// padding spreads their readers over the banks.
DEVICE void along_rows(Tensor spread, i64 rows, Tensor experts, Stack stack, const Matrix* m,
                       const Ending* end, int family, int height, int lines, LOCAL float* room) {
  const bool routed = height == 1 && experts.dtype != kAbsent;
  const i64 width = routed ? m->format.rows / stack.count : m->format.rows;
  const i64 padded = ceil_div(m->format.columns, STRIPE) * STRIPE;
  const int team = local_id() / TEAM;
  const int lane = local_id() % TEAM;
  const u32 tiles = (u32)ceil_div(rows, height);
  const i64 top = (i64)((u32)group_id() % tiles) * height;
  const i64 left = ((i64)((u32)group_id() / tiles) * TEAMS + team) * lines;
  const i64 expert = routed ? AS(i32, experts)[top] - stack.first : 0;
  const bool held = !routed || (expert >= 0 && expert < stack.count);
  const i64 first_x = routed ? top / stack.sharing : top;

  float sums[ROWS][LINES] = {{0}};
  for (i64 stripe = 0; held && stripe + lane * RUN < m->format.columns; stripe += STRIPE) {
    float runs[LINES][RUN];
    UNROLLED
    for (int n = 0; n < lines; ++n)
      load_run(m, family, expert * width + least(left + n, width - 1), stripe + lane * RUN,
               runs[n]);
    UNROLLED
    for (int r = 0; r < height; ++r) {
      GLOBAL const float* x = AS(float, spread) + least(first_x + r, rows - 1) * padded + stripe;
      UNROLLED
      for (int j = 0; j < RUN; j += 4) {
        const float4 four = ((GLOBAL const float4*)x)[j / 4 * TEAM + lane];
        UNROLLED
        for (int n = 0; n < lines; ++n) {
          const float two = fma(four.y, runs[n][j + 1], fma(four.x, runs[n][j], sums[r][n]));
          sums[r][n] = fma(four.w, runs[n][j + 3], fma(four.z, runs[n][j + 2], two));
        }
      }
    }
  }

  const int outputs = height * lines;
  UNROLLED
  for (int i = 0; i < outputs; ++i)
    room[(team * outputs + i) * (TEAM + 1) + lane] = sums[i / lines][i % lines];
  group_barrier();
  if (lane >= outputs || top + lane / lines >= rows || left + lane % lines >= width) return;
  float sum = 0;
  for (int i = 0; i < TEAM; ++i) sum += room[(team * outputs + lane) * (TEAM + 1) + i];
  const i64 column = left + lane % lines;
  if (held) {
    finish(end, (top + lane / lines) * width + column, expert * width + column, sum);
  } else {
    store(end->out, top * width + column, 0);
  }
}

#define PRODUCT_KERNEL(name, family, height, lines)                                        \
  KERNEL(name, (TENSOR(spread), i64 rows, TENSOR(experts), Stack stack, MATRIX, ENDING)) { \
    OPEN(spread);                                                                          \
    OPEN(experts);                                                                         \
    OPEN_MATRIX(matrix);                                                                   \
    OPEN_ENDING(end);                                                                      \
    SHARED(float, room, TEAMS * height * lines * (TEAM + 1));                              \
    along_rows(spread, rows, experts, stack, &matrix, &end, family, height, lines, room);  \
  }
#define PRODUCT_KERNELS(name, family)          \
  PRODUCT_KERNEL(name##_one_row, family, 1, 2) \
  PRODUCT_KERNEL(name##_rows, family, ROWS, LINES)

PRODUCT_KERNELS(floats, Family_floats)
PRODUCT_KERNELS(lookup, Family_lookup)
PRODUCT_KERNELS(bytes, Family_bytes)
PRODUCT_KERNELS(affine, Family_affine)
PRODUCT_KERNELS(fp8, Family_fp8)
PRODUCT_KERNELS(vectors, Family_vectors)
PRODUCT_KERNELS(ternary, Family_ternary)
PRODUCT_KERNEL(unaligned_one_row, kAnyFamily, 1, 2)
PRODUCT_KERNEL(unaligned_rows, kAnyFamily, ROWS, 1)

// x · W. A team's threads take adjacent columns, and the teams share the depth.
KERNEL(down_columns, (TENSOR(x), i64 rows, MATRIX, ENDING)) {
  OPEN(x);
  OPEN_MATRIX(matrix);
  OPEN_ENDING(end);
  SHARED(float, room, ROWS* GROUP);
  const i64 tiles = ceil_div(rows, ROWS);
  const i64 top = group_id() % tiles * ROWS;
  const int count = (int)least(ROWS, rows - top);
  const int team = local_id() / TEAM;
  const int lane = local_id() % TEAM;
  const i64 n = group_id() / tiles * TEAM + lane;

  float sums[ROWS] = {0};
  for (i64 k = team; n < format.columns && k < format.rows; k += TEAMS) {
    const float weight = weight_at(&matrix, k, n);
    for (int r = 0; r < ROWS; ++r) {
      if (r < count) sums[r] = fma(load(x, (top + r) * format.rows + k), weight, sums[r]);
    }
  }
  for (int r = 0; r < ROWS; ++r) room[r * GROUP + local_id()] = sums[r];
  group_barrier();
  for (int r = team; n < format.columns && r < count; r += TEAMS) {
    float sum = 0;
    for (int i = 0; i < TEAMS; ++i) sum += room[r * GROUP + i * TEAM + lane];
    finish(&end, (top + r) * format.columns + n, n, sum);
  }
}

// The first half of `add_lora`, x · aᵀ. A group per output.
KERNEL(lora_down, (TENSOR(x), TENSOR(adapters), TENSOR(a), TENSOR(narrow), i64 rank, i64 depth)) {
  OPEN(x);
  OPEN(adapters);
  OPEN(a);
  OPEN(narrow);
  SHARED(float, room, GROUP);
  const i64 row = group_id() / rank;
  const i64 adapter = load_integer(adapters, row) - 1;
  const i64 line = (adapter * rank + group_id() % rank) * depth;
  float sum = 0;
  for (i64 k = local_id(); adapter >= 0 && k < depth; k += GROUP)
    sum = fma(load(x, row * depth + k), load(a, line + k), sum);
  sum = group_sum(room, sum);
  if (local_id() == 0) AS(float, narrow)[group_id()] = sum;
}

// And the second. A thread per output.
KERNEL(lora_up, (TENSOR(y), TENSOR(adapters), TENSOR(b), TENSOR(narrow), TENSOR(out), i64 size,
                 i64 rank, i64 width)) {
  OPEN(y);
  OPEN(adapters);
  OPEN(b);
  OPEN(narrow);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  const i64 adapter = load_integer(adapters, i / width) - 1;
  const i64 line = (adapter * width + i % width) * rank;
  float change = -0.0f;
  for (i64 r = 0; adapter >= 0 && r < rank; ++r)
    change = fma(AS(float, narrow)[i / width * rank + r], load(b, line + r), change);
  store(out, i, load(y, i) + change);
}

// a · bᵀ of two int8 matrices. A team takes a row of b. With scales, the result is dequantized.
KERNEL(int8_product, (TENSOR(a), TENSOR(b), TENSOR(a_absmax), TENSOR(b_absmax), TENSOR(bias),
                      TENSOR(out), i64 rows, i64 width, i64 depth)) {
  OPEN(a);
  OPEN(b);
  OPEN(a_absmax);
  OPEN(b_absmax);
  OPEN(bias);
  OPEN(out);
  SHARED(i32, room, ROWS * TEAMS * (TEAM + 1));
  const i64 tiles = (rows + ROWS - 1) / ROWS;
  const i64 top = group_id() % tiles * ROWS;
  const int count = (int)least(ROWS, rows - top);
  const int team = local_id() / TEAM;
  const int lane = local_id() % TEAM;
  const i64 n = group_id() / tiles * TEAMS + team;

  i32 sums[ROWS] = {0};
  for (i64 k = lane; n < width && k < depth; k += TEAM) {
    const i32 weight = AS(i8, b)[n * depth + k];
    for (int r = 0; r < ROWS; ++r) {
      if (r < count) sums[r] += AS(i8, a)[(top + r) * depth + k] * weight;
    }
  }
  for (int r = 0; r < ROWS; ++r) room[(team * ROWS + r) * (TEAM + 1) + lane] = sums[r];
  group_barrier();
  if (n >= width || lane >= count) return;
  i64 sum = 0;
  for (int i = 0; i < TEAM; ++i) sum += room[(team * ROWS + lane) * (TEAM + 1) + i];
  const i64 m = top + lane;
  if (out.dtype == kI32) {
    AS(i32, out)[m * width + n] = (i32)sum;
  } else {
    const float scaled = (float)sum / (127 * 127) * load(b_absmax, n) * load(a_absmax, m);
    store(out, m * width + n, scaled + load_or_zero(bias, n));
  }
}
