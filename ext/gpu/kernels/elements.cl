// Tensors, threads and reductions: what every kernel uses.
//
// These files are compiled as OpenCL C 1.2, as CUDA and as SYCL, each behind its dialect. That
// gives the types i8 to u64, the qualifiers DEVICE, GLOBAL and LOCAL, KERNEL(name, (parameters)),
// SHARED(type, name, count), thread ids, `group_barrier`, `swap_in_team`, bit casts, and ATOMIC.
// Nothing else may differ between them.

// Threads in a work-group. A *team* is a run of them that reads adjacent memory, as a warp does.
#define GROUP 128
#define TEAM 32
#define TEAMS (GROUP / TEAM)
#define UNROLLED _Pragma("unroll")

// As in anybit/plugin.h.
enum { kAbsent = -1, kF32, kF16, kBf16, kI8, kU8, kI32, kI64 };

// The dtype is a run-time value. All threads take the same branch, which costs a GPU little.
typedef struct {
  GLOBAL u8* data;
  int dtype;
} Tensor;

// OpenCL cannot pass a pointer within a struct, so a tensor is three parameters until it is opened.
#define TENSOR(name) GLOBAL u8 *name##_buffer, i64 name##_offset, i64 name##_dtype
// A dialect whose kernels may start before their inputs are ready waits for those in
// BEFORE_OPENING.
#ifndef BEFORE_OPENING
#define BEFORE_OPENING
#endif
#define OPEN(name) \
  BEFORE_OPENING;  \
  const Tensor name = {name##_buffer + name##_offset, (int)name##_dtype}
#define AS(type, tensor) ((GLOBAL type*)(tensor).data)

DEVICE i64 global_id(void) { return group_id() * GROUP + local_id(); }
DEVICE i64 least(i64 a, i64 b) { return a < b ? a : b; }
DEVICE i64 greatest(i64 a, i64 b) { return a > b ? a : b; }
DEVICE i64 ceil_div(i64 count, i64 unit) { return (count + unit - 1) / unit; }
DEVICE float max_or_nan(float a, float b) { return a > b || isnan(a) ? a : b; }

// Of a floating-point tensor.
DEVICE float load(Tensor x, i64 i) {
  if (x.dtype == kF32) return AS(float, x)[i];
  const u16 bits = AS(u16, x)[i];
  return x.dtype == kF16 ? half_to_float(bits) : float_from_bits((u32)bits << 16);
}

DEVICE float load_or_zero(Tensor x, i64 i) { return x.dtype == kAbsent ? 0.0f : load(x, i); }

DEVICE void store(Tensor x, i64 i, float value) {
  if (x.dtype == kF32) {
    AS(float, x)[i] = value;
  } else if (x.dtype == kF16) {
    AS(u16, x)[i] = float_to_half(value);
  } else {
    const u32 bits = bits_from_float(value);
    AS(u16, x)[i] = (u16)(isnan(value) ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
  }
}

DEVICE i64 load_integer(Tensor x, i64 i) {
  if (x.dtype == kI8) return AS(i8, x)[i];
  if (x.dtype == kU8) return AS(u8, x)[i];
  return x.dtype == kI32 ? (i64)AS(i32, x)[i] : AS(i64, x)[i];
}

// Every thread of the group must call each of these. `room` holds GROUP floats.
DEVICE float team_sum(LOCAL float* room, float value) {
  for (int bit = TEAM / 2; bit > 0; bit /= 2) value += swap_in_team(room, value, bit);
  return value;
}

DEVICE float team_max(LOCAL float* room, float value) {
  for (int bit = TEAM / 2; bit > 0; bit /= 2)
    value = max_or_nan(value, swap_in_team(room, value, bit));
  return value;
}

DEVICE void share(LOCAL float* room, float value) {
  group_barrier();
  room[local_id()] = value;
  group_barrier();
}

// Of the threads that have the same place in each team.
DEVICE float sum_over_teams(LOCAL float* room, float value) {
  share(room, value);
  LOCAL const float* own = room + local_id() % TEAM;
  return (own[0] + own[TEAM]) + (own[2 * TEAM] + own[3 * TEAM]);
}

DEVICE float group_sum(LOCAL float* room, float value) {
  return sum_over_teams(room, team_sum(room, value));
}

DEVICE float group_max(LOCAL float* room, float value) {
  share(room, team_max(room, value));
  return max_or_nan(max_or_nan(room[0], room[TEAM]), max_or_nan(room[2 * TEAM], room[3 * TEAM]));
}
