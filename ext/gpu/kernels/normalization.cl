// A group per line. Its threads stride along the line, and meet in a reduction.

KERNEL(softmax, (TENSOR(x), TENSOR(out), i64 count, i64 inner)) {
  OPEN(x);
  OPEN(out);
  SHARED(float, room, GROUP);
  const i64 first = group_id() / inner * count * inner + group_id() % inner;
  float largest = -INFINITY;
  for (i64 i = local_id(); i < count; i += GROUP)
    largest = max_or_nan(largest, load(x, first + i * inner));
  largest = group_max(room, largest);
  float sum = 0;
  for (i64 i = local_id(); i < count; i += GROUP) sum += exp(load(x, first + i * inner) - largest);
  sum = group_sum(room, sum);
  for (i64 i = local_id(); i < count; i += GROUP)
    store(out, first + i * inner, exp(load(x, first + i * inner) - largest) / sum);
}

// One row of x, and its norm. Without a weight there is none. RMS normalization is layer
// normalization that takes the mean to be zero and has no bias.
typedef struct {
  Tensor x, weight, bias;
  i64 first;
  float mean, deviation;
} NormedRow;

#define NORMED TENSOR(x), TENSOR(weight), TENSOR(bias), i64 width, i64 centre, float eps
#define OPEN_NORMED(name, row) \
  OPEN(x);                     \
  OPEN(weight);                \
  OPEN(bias);                  \
  SHARED(float, room, GROUP);  \
  const NormedRow name = measure_row(x, weight, bias, (row) * width, width, centre, eps, room)

// Of a thread's share of a row, less `mean`. Its loads come in batches, so that they overlap.
DEVICE float sum_of_powers(Tensor x, i64 first, i64 width, float mean, bool squares) {
  float sum = 0;
  for (i64 i = local_id(); i < width; i += 16 * GROUP) {
    float batch[16];
    if (x.dtype == kF32) {
      UNROLLED
      for (int j = 0; j < 16; ++j)
        batch[j] = i + j * GROUP < width ? AS(float, x)[first + i + j * GROUP] : mean;
    } else {
      UNROLLED
      for (int j = 0; j < 16; ++j)
        batch[j] = i + j * GROUP < width ? load(x, first + i + j * GROUP) : mean;
    }
    UNROLLED
    for (int j = 0; j < 16; ++j) sum = fma(batch[j] - mean, squares ? batch[j] - mean : 1.0f, sum);
  }
  return sum;
}

DEVICE NormedRow measure_row(Tensor x, Tensor weight, Tensor bias, i64 first, i64 width, i64 centre,
                             float eps, LOCAL float* room) {
  const i64 measured = weight.dtype == kAbsent ? 0 : width;
  const float sum = sum_of_powers(x, first, centre ? measured : 0, 0, false);
  const float mean = group_sum(room, sum) / (float)width;
  const float squares = group_sum(room, sum_of_powers(x, first, measured, mean, true));
  const NormedRow row = {x, weight, bias, first, mean, sqrt(squares / (float)width + eps)};
  return row;
}

DEVICE float normed(const NormedRow* row, float value, float weight, float bias) {
  return fma((value - row->mean) / row->deviation, weight, bias);
}

DEVICE float normed_at(const NormedRow* row, i64 i) {
  const float value = load(row->x, row->first + i);
  if (row->weight.dtype == kAbsent) return value;
  return normed(row, value, load(row->weight, i), load_or_zero(row->bias, i));
}

KERNEL(normalize_rows, (NORMED, TENSOR(out))) {
  OPEN_NORMED(row, group_id());
  OPEN(out);
  for (i64 i = local_id(); i < width; i += GROUP) store(out, row.first + i, normed_at(&row, i));
}
