// A thread per element of the output, so that neighbours read and write adjacent memory.

// Gives the bits of an element of any dtype, and writes them.
DEVICE u64 load_bits(Tensor x, i64 i) {
  if (x.dtype == kI8 || x.dtype == kU8) return AS(u8, x)[i];
  if (x.dtype == kF16 || x.dtype == kBf16) return AS(u16, x)[i];
  return x.dtype == kI64 ? AS(u64, x)[i] : (u64)AS(u32, x)[i];
}

DEVICE void store_bits(Tensor x, i64 i, u64 bits) {
  if (x.dtype == kI8 || x.dtype == kU8) {
    AS(u8, x)[i] = (u8)bits;
  } else if (x.dtype == kF16 || x.dtype == kBf16) {
    AS(u16, x)[i] = (u16)bits;
  } else if (x.dtype == kI64) {
    AS(u64, x)[i] = bits;
  } else {
    AS(u32, x)[i] = (u32)bits;
  }
}

DEVICE i64 truncate_saturating(float value) {
  const i64 most = (i64)(~(u64)0 >> 1);
  if (isnan(value)) return 0;
  if (fabs(value) >= 0x1p63f) return value > 0 ? most : -most - 1;
  return (i64)value;
}

KERNEL(cast_elements, (TENSOR(x), TENSOR(out), i64 size)) {
  OPEN(x);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  if (out.dtype <= kBf16) {
    store(out, i, x.dtype <= kBf16 ? load(x, i) : (float)load_integer(x, i));
    return;
  }
  i64 value = x.dtype <= kBf16 ? truncate_saturating(load(x, i)) : load_integer(x, i);
  if (out.dtype != kI64) {
    const i64 most = out.dtype == kI8 ? 127 : out.dtype == kU8 ? 255 : 2147483647;
    const i64 lowest = out.dtype == kU8 ? 0 : -most - 1;
    value = value < lowest ? lowest : least(value, most);
  }
  store_bits(out, i, (u64)value);
}

// As `Function` on the host.
enum {
  kUnchanged,
  kRelu,
  kSilu,
  kGelu,
  kGeluTanh,
  kSigmoid,
  kSignedRoot,
  kSoftCap,
  kClamp,
  kAdd,
  kMul,
  kClampedSwiglu
};

DEVICE float sigmoid(float x) { return 1 / (1 + exp(-x)); }
DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }  // NaN stays.

DEVICE float activate(i64 function, float x) {
  if (function == kUnchanged) return x;
  if (function == kRelu) return x < 0 ? 0.0f : x;
  if (function == kSilu) return x / (1 + exp(-x));
  if (function == kGelu) return x / 2 * erfc(x * -0.70710678f);
  // (1 + tanh z) / 2 is 1 / (1 + exp(-2z)), in which nothing cancels.
  return x / (1 + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
}

DEVICE float apply(i64 function, float x, float y, float limit, float alpha) {
  if (function <= kGeluTanh) return activate(function, x);
  if (function == kSigmoid) return sigmoid(x);
  if (function == kSignedRoot) return x < 0 ? -sqrt(-x) : sqrt(x);
  if (function == kSoftCap) return limit * tanh(x / limit);
  if (function == kClamp) return x > limit ? limit : x < alpha ? alpha : x;
  if (function != kClampedSwiglu) return function == kAdd ? x + y : x * y;
  const float gate = at_most(x, limit);
  return gate * sigmoid(alpha * gate) * (1 - at_most(-at_most(y, limit), limit));
}

KERNEL(map_elements,
       (TENSOR(x), TENSOR(y), TENSOR(out), i64 size, i64 function, float limit, float alpha)) {
  OPEN(x);
  OPEN(y);
  OPEN(out);
  const i64 i = global_id();
  if (i < size) store(out, i, apply(function, load(x, i), load_or_zero(y, i), limit, alpha));
}

KERNEL(slice_columns, (TENSOR(x), TENSOR(out), i64 size, i64 columns, i64 first, i64 count)) {
  OPEN(x);
  OPEN(out);
  const i64 i = global_id();
  if (i < size) store_bits(out, i, load_bits(x, i / count * columns + first + i % count));
}

KERNEL(gather_columns, (TENSOR(x), TENSOR(columns), TENSOR(out), i64 size, i64 width, i64 count)) {
  OPEN(x);
  OPEN(columns);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  const i64 column = load_integer(columns, i % count);
  store_bits(out, i, column >= 0 && column < width ? load_bits(x, i / count * width + column) : 0);
}

KERNEL(scale_columns, (TENSOR(x), TENSOR(weight), TENSOR(bias), TENSOR(out), i64 size, i64 width)) {
  OPEN(x);
  OPEN(weight);
  OPEN(bias);
  OPEN(out);
  const i64 i = global_id();
  if (i < size)
    store(out, i, fma(load(x, i), load(weight, i % width), load_or_zero(bias, i % width)));
}

KERNEL(embedding, (TENSOR(table), TENSOR(ids), TENSOR(out), i64 size, i64 width)) {
  OPEN(table);
  OPEN(ids);
  OPEN(out);
  const i64 i = global_id();
  if (i < size) store(out, i, load(table, load_integer(ids, i / width) * width + i % width));
}

// A group turns a square in local memory, so that it both reads and writes along rows.
KERNEL(transpose_tiles, (TENSOR(x), TENSOR(out), i64 rows, i64 columns)) {
  OPEN(x);
  OPEN(out);
  typedef u64 Line[TEAM + 1];
  SHARED(Line, tile, TEAM);
  const i64 across = (columns + TEAM - 1) / TEAM;
  const i64 top = group_id() / across * TEAM;
  const i64 left = group_id() % across * TEAM;
  const int lane = local_id() % TEAM;
  for (int i = local_id() / TEAM; i < TEAM; i += TEAMS) {
    if (top + i < rows && left + lane < columns)
      tile[i][lane] = load_bits(x, (top + i) * columns + left + lane);
  }
  group_barrier();
  for (int i = local_id() / TEAM; i < TEAM; i += TEAMS) {
    if (left + i < columns && top + lane < rows)
      store_bits(out, (left + i) * rows + top + lane, tile[lane][i]);
  }
}
