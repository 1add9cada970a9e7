// A thread per value. `out` already holds x.

enum { kSum, kMin, kMax, kAnd, kOr, kXor };

#define COMBINE(type, place, value)                                \
  if (reduction == kSum) ATOMIC(add, type)(place, value, RELAXED); \
  if (reduction == kMin) ATOMIC(min, type)(place, value, RELAXED); \
  if (reduction == kMax) ATOMIC(max, type)(place, value, RELAXED)

#define COMBINE_BITS(type, place, value)                               \
  if (reduction == kAnd) ATOMIC(bit_and, type)(place, value, RELAXED); \
  if (reduction == kOr) ATOMIC(bit_or, type)(place, value, RELAXED);   \
  if (reduction == kXor) ATOMIC(bit_xor, type)(place, value, RELAXED)

KERNEL(scatter_reduce,
       (TENSOR(index), TENSOR(values), TENSOR(out), i64 size, i64 width, i64 reduction)) {
  OPEN(index);
  OPEN(values);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  const i64 target = load_integer(index, i / width) * width + i % width;
  if (out.dtype == kF32) {
    COMBINE(f32, AS(f32, out) + target, AS(f32, values)[i]);
  } else if (out.dtype == kI32) {
    COMBINE(i32, AS(i32, out) + target, AS(i32, values)[i]);
    COMBINE_BITS(i32, AS(i32, out) + target, AS(i32, values)[i]);
  } else {
#ifdef ATOMICS_64
    COMBINE(i64, AS(i64, out) + target, AS(i64, values)[i]);
    COMBINE_BITS(i64, AS(i64, out) + target, AS(i64, values)[i]);
#endif
  }
}
