// The layers with a state, in float32. While rows follow each other through one cell, their state
// stays in registers, and their inputs are read a batch at a time.

constexpr int kBatchRows = 16;

struct CellNumbers {
  Tensor cells, from, to;
  i64 rows, cell_size;

  DEVICE Step step(int row) const { return step_of(cells, from, to, cell_size, row); }
  // Whether the row starts from a cell, and not from what the row before it left in registers.
  DEVICE bool reads(int row) const {
    return row == 0 || AS(i32, from)[row] != AS(i32, to)[row - 1];
  }
  // Whether the next row would not overwrite the row's state before anything reads it.
  DEVICE bool writes(int row) const {
    return row + 1 == rows || reads(row + 1) || AS(i32, to)[row + 1] != AS(i32, to)[row];
  }
};

// A thread for each column.
KERNEL(causal_conv_held, (TENSOR(x), TENSOR(weight), CELLS, TENSOR(out), i64 /*taps*/, i64 width)) {
  OPEN(x);
  OPEN(weight);
  OPEN_CELLS;
  OPEN(out);
  const CellNumbers numbers{cells, from, to, rows, cell_size};
  const i64 column = global_id();
  if (column >= width) return;
  float weights[kHeldTaps], inputs[kHeldTaps];
  UNROLLED
  for (int tap = 0; tap < kHeldTaps; ++tap) weights[tap] = load(weight, tap * width + column);
  __shared__ float batch[kBatchRows][GROUP];
  for (int row = 0; row < rows; ++row) {
    if (row % kBatchRows == 0) {
      UNROLLED
      for (int i = 0; i < kBatchRows; ++i)
        batch[i][threadIdx.x] = AS(float, x)[least(row + i, rows - 1) * width + column];
    }
    const Step step = numbers.step(row);
    const bool reads = numbers.reads(row), writes = numbers.writes(row);
    UNROLLED
    for (int tap = 0; tap + 1 < kHeldTaps; ++tap)
      inputs[tap] = reads ? state_before(step, tap * width + column) : inputs[tap + 1];
    inputs[kHeldTaps - 1] = batch[row % kBatchRows][threadIdx.x];
    float sum = 0;
    UNROLLED
    for (int tap = 0; tap < kHeldTaps; ++tap) {
      sum = fma(inputs[tap], weights[tap], sum);
      if (writes && tap > 0) step.after[(tap - 1) * width + column] = inputs[tap];
    }
    AS(float, out)[row * width + column] = sum;
  }
}

// All that the delta rule takes from a row, for one head and 32 columns.
struct alignas(16) DeltaRow {
  float q[kHeldKeys], k[kHeldKeys], v[kWarp];
  float decay, rate;
};

// Scales a vector to this length, and pads it with zeros. A warp does that together.
DEVICE void normalize(const float* vector, int size, float length, float* to) {
  float own[kHeldKeys / kWarp], squares = 0;
  UNROLLED
  for (int j = 0; j < kHeldKeys / kWarp; ++j) {
    own[j] = j * kWarp + lane_id() < size ? vector[j * kWarp + lane_id()] : 0;
    squares = fma(own[j], own[j], squares);
  }
  const float factor = length / sqrt(sum_of_lanes(squares) + 1e-6f);
  UNROLLED
  for (int j = 0; j < kHeldKeys / kWarp; ++j) to[j * kWarp + lane_id()] = own[j] * factor;
}

// A block takes 32 columns of one head's state, a warp eight, and a lane a quarter of one.
KERNEL(delta_rule_held, (TENSOR(qkv), TENSOR(a), TENSOR(b), TENSOR(log_rates), TENSOR(bias), CELLS,
                         TENSOR(out), i64 key_heads, i64 heads, i64 key_size, i64 value_size)) {
  OPEN(qkv);
  OPEN(a);
  OPEN(b);
  OPEN(log_rates);
  OPEN(bias);
  OPEN_CELLS;
  OPEN(out);
  const CellNumbers numbers{cells, from, to, rows, cell_size};
  const int head = blockIdx.x % (u32)heads, first_column = blockIdx.x / (u32)heads * kWarp;
  const int keys = (int)key_size, values = (int)value_size, all_keys = (int)key_heads * keys;
  const int own_column = 8 * warp_id() + lane_id() % 8, column = first_column + own_column;
  const auto key_of = [](int i) { return i / 4 * 16 + lane_id() / 8 * 4 + i % 4; };
  __shared__ DeltaRow batch[kBatchRows];
  const auto prepare = [&](int row, DeltaRow& to) {
    const float* line = AS(float, qkv) + row * (2 * all_keys + heads * values);
    const float* q = line + head / ((int)heads / (int)key_heads) * keys;
    normalize(q, keys, 1 / sqrt((float)keys), to.q);
    normalize(q + all_keys, keys, 1, to.k);
    to.v[lane_id()] =
        line[2 * all_keys + head * values + min(first_column + lane_id(), values - 1)];
    if (lane_id() != 0) return;
    to.decay = decay_of(load(a, row * heads + head) + load(bias, head), load(log_rates, head));
    to.rate = sigmoid(load(b, row * heads + head));
  };

  float state[kHeldKeys / 4];
  const auto times_state = [&](const float* vector) {
    float sums[4] = {};
    UNROLLED
    for (int i = 0; i < kHeldKeys / 4; ++i)
      sums[i % 4] = fma(vector[key_of(i)], state[i], sums[i % 4]);
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), 8);
  };
  for (int row = 0; row < rows; ++row) {
    if (row % kBatchRows == 0) {
      __syncthreads();
      for (int i = warp_id(); i < kBatchRows && row + i < rows; i += TEAMS)
        prepare(row + i, batch[i]);
      __syncthreads();
    }
    const DeltaRow& own = batch[row % kBatchRows];
    const Step step = numbers.step(row);
    const auto is_inside = [&](int i) { return column < values && key_of(i) < keys; };
    const auto place_of = [&](int i) { return (head * keys + key_of(i)) * values + column; };
    if (numbers.reads(row)) {
      UNROLLED
      for (int i = 0; i < kHeldKeys / 4; ++i)
        state[i] = is_inside(i) ? state_before(step, place_of(i)) : 0;
    }
    const float change = (own.v[own_column] - own.decay * times_state(own.k)) * own.rate;
    UNROLLED
    for (int i = 0; i < kHeldKeys / 4; ++i)
      state[i] = fma(own.k[key_of(i)], change, own.decay * state[i]);
    const float result = times_state(own.q);
    if (lane_id() < 8 && column < values)
      AS(float, out)[(row * heads + head) * values + column] = result;
    if (!numbers.writes(row)) continue;
    UNROLLED
    for (int i = 0; i < kHeldKeys / 4; ++i) {
      if (is_inside(i)) step.after[place_of(i)] = state[i];
    }
  }
}
