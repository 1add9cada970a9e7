// x times a matrix of weights in any format, which is decoded in registers and never expanded.
//
// A thread holds the sums of up to ROWS rows of x, so each weight that it loads serves them all. An
// output is summed in the same order whatever the other rows are.
//
// If the sum runs along the weights' rows, a team takes one row, its threads read adjacent weights,
// and their sums meet in local memory. If it runs down the columns, a team's threads take adjacent
// columns, and the teams share the depth.

#define ROWS 8
// The weights that a thread loads at a time: in 4 bits, one word.
#define RUN 8

enum { kDense, kEightBits, kFourBits };

typedef struct {
  int format;
  i64 columns;
  Tensor data;  // Dense weights, or 8-bit codes.
  Tensor absmax;
  i64 blocks;  // The scales in a row of 8-bit codes, each for 64 of them; 0 if one serves all.
  const Stored4* stored;
} Weights;

DEVICE float weight_at(const Weights* w, i64 row, i64 column) {
  const i64 i = row * w->columns + column;
  if (w->format == kDense) return load(w->data, i);
  if (w->format == kFourBits) return element_4bit(w->stored, i);
  const float absmax = AS(float, w->absmax)[w->blocks == 0 ? row : row * w->blocks + column / 64];
  return (float)AS(i8, w->data)[i] * (absmax * (1.0f / 127));
}

// The RUN weights of a row that lie `step` apart from `column` on. Those past its end are not set.
DEVICE void load_run(const Weights* w, i64 row, i64 column, int step, float* run) {
  if (w->format == kFourBits && w->columns % RUN == 0 && (size_t)w->stored->packed.data % 4 == 0) {
    const i64 first = row * w->columns + column;
    const u32 word = AS(u32, w->stored->packed)[first / RUN];
    const float scale = scale_4bit(w->stored, first);
    for (int j = 0; j < RUN; ++j) run[j] = w->stored->values[(word >> 4 * (j ^ 1)) & 15] * scale;
    return;
  }
  for (int j = 0; j < RUN; ++j) {
    if (column + j * step < w->columns) run[j] = weight_at(w, row, column + j * step);
  }
}

// `room` holds ROWS · TEAMS · (TEAM + 1) floats; the padding spreads its readers over the banks.
DEVICE void along_rows(Tensor x, const Weights* w, Tensor bias, Tensor out, i64 rows, i64 width,
                       LOCAL float* room) {
  const i64 tiles = (rows + ROWS - 1) / ROWS;
  const i64 top = group_id() % tiles * ROWS;
  const int count = (int)least(ROWS, rows - top);
  const int team = local_id() / TEAM;
  const int lane = local_id() % TEAM;
  const i64 n = group_id() / tiles * TEAMS + team;
  const i64 depth = w->columns;
  const int step = w->format == kFourBits ? 1 : TEAM;

  float sums[ROWS] = {0};
  for (i64 k = step == 1 ? lane * RUN : lane; n < width && k < depth; k += TEAM * RUN) {
    float run[RUN];
    load_run(w, n, k, step, run);
    for (int r = 0; r < ROWS; ++r) {
      if (r >= count) break;
      for (int j = 0; j < RUN; ++j) {
        if (k + j * step < depth)
          sums[r] = fma(load(x, (top + r) * depth + k + j * step), run[j], sums[r]);
      }
    }
  }
  for (int r = 0; r < ROWS; ++r) room[(team * ROWS + r) * (TEAM + 1) + lane] = sums[r];
  group_barrier();
  if (n < width && lane < count) {
    float sum = 0;
    for (int i = 0; i < TEAM; ++i) sum += room[(team * ROWS + lane) * (TEAM + 1) + i];
    store(out, (top + lane) * width + n, sum + load_or_zero(bias, n));
  }
}

DEVICE void down_columns(Tensor x, const Weights* w, Tensor bias, Tensor out, i64 rows, i64 depth,
                         LOCAL float* room) {
  const i64 tiles = (rows + ROWS - 1) / ROWS;
  const i64 top = group_id() % tiles * ROWS;
  const int count = (int)least(ROWS, rows - top);
  const int team = local_id() / TEAM;
  const int lane = local_id() % TEAM;
  const i64 n = group_id() / tiles * TEAM + lane;

  float sums[ROWS] = {0};
  for (i64 k = team; n < w->columns && k < depth; k += TEAMS) {
    const float weight = weight_at(w, k, n);
    for (int r = 0; r < ROWS; ++r) {
      if (r < count) sums[r] = fma(load(x, (top + r) * depth + k), weight, sums[r]);
    }
  }
  for (int r = 0; r < ROWS; ++r) room[r * GROUP + local_id()] = sums[r];
  group_barrier();
  for (int r = team; n < w->columns && r < count; r += TEAMS) {
    float sum = 0;
    for (int i = 0; i < TEAMS; ++i) sum += room[r * GROUP + i * TEAM + lane];
    store(out, (top + r) * w->columns + n, sum + load_or_zero(bias, n));
  }
}

// Two kernels for each format. `extent` is the number of the weights' rows.
#define PRODUCT TENSOR(x), TENSOR(bias), TENSOR(out), i64 rows, i64 extent, i64 columns
#define RUN_PRODUCT(direction, weights)         \
  OPEN(x);                                      \
  OPEN(bias);                                   \
  OPEN(out);                                    \
  SHARED float room[ROWS * TEAMS * (TEAM + 1)]; \
  direction(x, &weights, bias, out, rows, extent, room)

#define PRODUCT_KERNELS(direction)                                                   \
  KERNEL dense_##direction(PRODUCT, TENSOR(data)) {                                  \
    OPEN(data);                                                                      \
    const Weights w = {kDense, columns, data, data, 0, 0};                           \
    RUN_PRODUCT(direction, w);                                                       \
  }                                                                                  \
  KERNEL eight_bits_##direction(PRODUCT, TENSOR(data), TENSOR(absmax), i64 blocks) { \
    OPEN(data);                                                                      \
    OPEN(absmax);                                                                    \
    const Weights w = {kEightBits, columns, data, absmax, blocks, 0};                \
    RUN_PRODUCT(direction, w);                                                       \
  }                                                                                  \
  KERNEL four_bits_##direction(PRODUCT, STORED4) {                                   \
    OPEN_STORED4(stored);                                                            \
    const Weights w = {kFourBits, columns, packed, absmax, 0, &stored};              \
    RUN_PRODUCT(direction, w);                                                       \
  }

PRODUCT_KERNELS(along_rows)
PRODUCT_KERNELS(down_columns)

// a · bᵀ of two int8 matrices, laid out as `along_rows`. With scales, it is dequantized.
KERNEL int8_product(TENSOR(a), TENSOR(b), TENSOR(a_absmax), TENSOR(b_absmax), TENSOR(bias),
                    TENSOR(out), i64 rows, i64 width, i64 depth) {
  OPEN(a);
  OPEN(b);
  OPEN(a_absmax);
  OPEN(b_absmax);
  OPEN(bias);
  OPEN(out);
  SHARED i32 room[ROWS * TEAMS * (TEAM + 1)];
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
