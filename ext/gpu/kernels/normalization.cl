// A group per line. Its threads stride along the line, and meet in a reduction.

KERNEL softmax(TENSOR(x), TENSOR(out), i64 count, i64 inner) {
  OPEN(x);
  OPEN(out);
  SHARED float room[GROUP];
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

// RMS normalization is layer normalization that takes the mean to be zero and has no bias.
KERNEL normalize_rows(TENSOR(x), TENSOR(weight), TENSOR(bias), TENSOR(out), i64 width, i64 centre,
                      float eps) {
  OPEN(x);
  OPEN(weight);
  OPEN(bias);
  OPEN(out);
  SHARED float room[GROUP];
  const i64 row = group_id() * width;
  float sum = 0;
  for (i64 i = local_id(); centre && i < width; i += GROUP) sum += load(x, row + i);
  const float mean = group_sum(room, sum) / (float)width;
  float squares = 0;
  for (i64 i = local_id(); i < width; i += GROUP) {
    const float centred = load(x, row + i) - mean;
    squares = fma(centred, centred, squares);
  }
  const float deviation = sqrt(group_sum(room, squares) / (float)width + eps);
  for (i64 i = local_id(); i < width; i += GROUP) {
    const float normalized = (load(x, row + i) - mean) / deviation;
    store(out, row + i, fma(normalized, load(weight, i), load_or_zero(bias, i)));
  }
}
