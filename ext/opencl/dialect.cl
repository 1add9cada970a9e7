// The words that ext/gpu/kernels are written in, for OpenCL C 1.2 and newer.

#pragma OPENCL FP_CONTRACT OFF

typedef char i8;
typedef uchar u8;
typedef ushort u16;

// The language has no variadic macros, so the parameters come in parentheses of their own.
#define KERNEL(name, parameters) \
  __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void name parameters
#define DEVICE static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED(type, name, count) __local type name[count]

#define ATOMIC(operation, type) atomics_##operation##_##type
#define ATTEMPT(type) atomics_attempt_##type
#define CHANGE(type) atomics_change_##type
#define MODIFY ATOMICS_MODIFY
#define RELAXED ATOMICS_RELAXED
#define ACQUIRE ATOMICS_ACQUIRE
#define RELEASE ATOMICS_RELEASE
#define ACQ_REL ATOMICS_ACQ_REL
#define SEQ_CST ATOMICS_SEQ_CST

DEVICE int local_id(void) { return (int)get_local_id(0); }
DEVICE i64 group_id(void) { return (i64)get_group_id(0); }
DEVICE void group_barrier(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }

// The value of the thread whose id differs in `bit`. OpenCL 1.2 has no sub-groups.
DEVICE float swap_in_team(LOCAL float* room, float value, int bit) {
  group_barrier();
  room[local_id()] = value;
  group_barrier();
  return room[local_id() ^ bit];
}

DEVICE float float_from_bits(u32 bits) { return as_float(bits); }
DEVICE u32 bits_from_float(float value) { return as_uint(value); }
DEVICE float half_to_float(u16 bits) { return vload_half(0, (const half*)&bits); }
DEVICE u16 float_to_half(float value) {
  u16 bits;
  vstore_half_rte(value, 0, (half*)&bits);
  return bits;
}
