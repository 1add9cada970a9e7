// Blockwise 8-bit and 4-bit quantization; docs/formats.md has the layouts. Block sizes are powers
// of two, and are passed as shifts.

// A team per block.
KERNEL(block_absmax, (TENSOR(x), TENSOR(absmax), i64 size, i64 shift)) {
  OPEN(x);
  OPEN(absmax);
  SHARED(float, room, GROUP);
  const i64 block = global_id() / TEAM;
  const int lane = local_id() % TEAM;
  float largest = 0;
  for (i64 i = (block << shift) + lane; i < least((block + 1) << shift, size); i += TEAM)
    largest = max_or_nan(largest, fabs(load(x, i)));
  room[local_id()] = largest;
  group_barrier();
  if (lane != 0 || block << shift >= size) return;
  for (int i = 1; i < TEAM; ++i) largest = max_or_nan(largest, room[local_id() + i]);
  store(absmax, block, largest);
}

// A codebook of 256 in ascending order, each entry with the first code that has its value.
typedef struct {
  float values[256];
  i32 codes[256];
} SortedCodebook;

// A thread per entry, which counts those that come before it.
KERNEL(sort_codebook, (TENSOR(code), TENSOR(scratch), i64 place)) {
  OPEN(code);
  OPEN(scratch);
  const int own = (int)global_id();
  const float value = load(code, own);
  int rank = 0;
  int first = own;
  for (int other = own - 1; other >= 0; --other) {
    rank += load(code, other) <= value;
    if (load(code, other) == value) first = other;
  }
  for (int other = own + 1; other < 256; ++other) rank += load(code, other) < value;
  AS(SortedCodebook, scratch)[place].values[rank] = value;
  AS(SortedCodebook, scratch)[place].codes[rank] = first;
}

// Of value / absmax; a tie goes to the smaller entry.
DEVICE u8 nearest_code(GLOBAL const SortedCodebook* book, float value, float absmax) {
  const float scaled = absmax > 0 && isfinite(absmax) ? value / absmax : 0.0f;
  int low = 0;
  for (int step = 128; step > 0; step /= 2) low += book->values[low + step] <= scaled ? step : 0;
  const int high = low == 255 ? low : low + 1;
  // The midpoint need not be a float, so the sum's rounding error settles what looks like a tie.
  const float a = book->values[low];
  const float b = book->values[high];
  const float sum = a + b;
  const float error = (a - (sum - (sum - a))) + (b - (sum - a));
  return (u8)book->codes[2 * scaled > sum || (2 * scaled == sum && error < 0) ? high : low];
}

KERNEL(encode_8bit,
       (TENSOR(x), TENSOR(absmax), TENSOR(scratch), TENSOR(codes), i64 size, i64 shift)) {
  OPEN(x);
  OPEN(absmax);
  OPEN(scratch);
  OPEN(codes);
  const i64 i = global_id();
  if (i < size)
    codes.data[i] = nearest_code(AS(SortedCodebook, scratch), load(x, i), load(absmax, i >> shift));
}

KERNEL(decode_8bit, (TENSOR(codes), TENSOR(absmax), TENSOR(code), TENSOR(mean), TENSOR(out),
                     i64 size, i64 shift)) {
  OPEN(codes);
  OPEN(absmax);
  OPEN(code);
  OPEN(mean);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  const float value = load(code, codes.data[i]) * load(absmax, i >> shift);
  store(out, i, mean.dtype == kAbsent ? value : value + load(mean, 0));
}

// The host has the same struct.
typedef struct {
  float values[16];
  float midpoints[16];
  i32 ascending[16];
} Codebook4;

// A thread per byte. An odd count is padded with a zero.
KERNEL(encode_4bit,
       (TENSOR(x), TENSOR(absmax), TENSOR(packed), i64 size, i64 shift, Codebook4 book)) {
  OPEN(x);
  OPEN(absmax);
  OPEN(packed);
  const i64 first = 2 * global_id();
  if (first >= size) return;
  const float largest = load(absmax, first >> shift);
  const float factor = 1 / (largest < 1e-38f ? 1e-38f : largest);
  int pair = 0;
  for (i64 i = first; i < first + 2; ++i) {
    const float scaled = (i < size ? load(x, i) : 0.0f) * factor;
    int code = book.ascending[0];
    for (int rank = 0; rank < 15; ++rank)
      code = book.midpoints[rank] < scaled ? book.ascending[rank + 1] : code;
    pair = pair << 4 | code;
  }
  packed.data[first / 2] = (u8)pair;
}
