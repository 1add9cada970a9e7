// Atomics on global memory for OpenCL C 1.2 and newer; docs/atomics.md is the contract.
//
// The language has no overloads, so the type is part of each name: atomics_add_f32. i32, u32 and
// f32 are always there, i64 and u64 if ATOMICS_64 is defined, and f64 if ATOMICS_F64 is.

typedef int i32;
typedef uint u32;
typedef long i64;
typedef ulong u64;
typedef float f32;

enum { ATOMICS_RELAXED, ATOMICS_ACQUIRE, ATOMICS_RELEASE, ATOMICS_ACQ_REL, ATOMICS_SEQ_CST };

// The built-in atomics are relaxed. Any other ordering gets the strongest fence that the language
// has, before and after.
static inline void atomics_fence(int order) {
  if (order == ATOMICS_RELAXED) return;
#if __OPENCL_C_VERSION__ == 200 || \
    (defined(__opencl_c_atomic_order_seq_cst) && defined(__opencl_c_atomic_scope_device))
  atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_seq_cst, memory_scope_device);
#else
  mem_fence(CLK_GLOBAL_MEM_FENCE);
#endif
}

// Replaces the value with `expression`, in which it is `change.before`. `change` is a variable of
// type atomics_change_T. It stands in for a function argument, which OpenCL C does not have.
#define ATOMICS_MODIFY(T, change, place, expression, order)                                   \
  do {                                                                                        \
    atomics_attempt_##T attempt_ = {atomics_load_##T(place, ATOMICS_RELAXED), false};         \
    while (!attempt_.success) {                                                               \
      (change).before = attempt_.old;                                                         \
      (change).after = (expression);                                                          \
      attempt_ = atomics_compare_and_swap_##T(place, (change).before, (change).after, order); \
    }                                                                                         \
  } while (0)

// `Bits` is the unsigned integer of T's size, and `prefix` that of the built-ins for it.
#define ATOMICS_EXCHANGES(T, native, Bits, prefix)                                                 \
  typedef struct {                                                                                 \
    T old;                                                                                         \
    bool success;                                                                                  \
  } atomics_attempt_##T;                                                                           \
  typedef struct {                                                                                 \
    T before, after;                                                                               \
  } atomics_change_##T;                                                                            \
  static inline atomics_attempt_##T atomics_compare_and_swap_##T(                                  \
      volatile __global T* place, T expected, T desired, int order) {                              \
    atomics_fence(order);                                                                          \
    const Bits old =                                                                               \
        prefix##_cmpxchg((volatile __global Bits*)place, as_##Bits(expected), as_##Bits(desired)); \
    atomics_fence(order);                                                                          \
    const atomics_attempt_##T attempt = {as_##native(old), old == as_##Bits(expected)};            \
    return attempt;                                                                                \
  }                                                                                                \
  static inline T atomics_swap_##T(volatile __global T* place, T value, int order) {               \
    atomics_fence(order);                                                                          \
    const Bits old = prefix##_xchg((volatile __global Bits*)place, as_##Bits(value));              \
    atomics_fence(order);                                                                          \
    return as_##native(old);                                                                       \
  }                                                                                                \
  static inline T atomics_load_##T(volatile __global T* place, int order) {                        \
    return atomics_compare_and_swap_##T(place, 0, 0, order).old;                                   \
  }                                                                                                \
  static inline void atomics_store_##T(volatile __global T* place, T value, int order) {           \
    atomics_swap_##T(place, value, order);                                                         \
  }

#define ATOMICS_BUILT_IN(name, T, function)                                              \
  static inline T atomics_##name##_##T(volatile __global T* place, T value, int order) { \
    atomics_fence(order);                                                                \
    const T old = function(place, value);                                                \
    atomics_fence(order);                                                                \
    return old;                                                                          \
  }

#define ATOMICS_INTEGER(T, native, Bits, prefix) \
  ATOMICS_EXCHANGES(T, native, Bits, prefix)     \
  ATOMICS_BUILT_IN(add, T, prefix##_add)         \
  ATOMICS_BUILT_IN(sub, T, prefix##_sub)         \
  ATOMICS_BUILT_IN(min, T, prefix##_min)         \
  ATOMICS_BUILT_IN(max, T, prefix##_max)         \
  ATOMICS_BUILT_IN(bit_and, T, prefix##_and)     \
  ATOMICS_BUILT_IN(bit_or, T, prefix##_or)       \
  ATOMICS_BUILT_IN(bit_xor, T, prefix##_xor)

#define ATOMICS_LOOP(name, T, expression)                                                \
  static inline T atomics_##name##_##T(volatile __global T* place, T value, int order) { \
    atomics_change_##T change;                                                           \
    ATOMICS_MODIFY(T, change, place, expression, order);                                 \
    return change.before;                                                                \
  }

// In min and max, NaN wins and -0 is below 0.
#define ATOMICS_FLOAT(T, native, Bits, prefix)                       \
  ATOMICS_EXCHANGES(T, native, Bits, prefix)                         \
  static inline T atomics_pick_##T(T a, T b, bool lesser) {          \
    if (isnan(a) || isnan(b)) return (T)NAN;                         \
    return (a == b ? signbit(a) != 0 : a < b) == lesser ? a : b;     \
  }                                                                  \
  ATOMICS_LOOP(add, T, change.before + value)                        \
  ATOMICS_LOOP(sub, T, change.before - value)                        \
  ATOMICS_LOOP(min, T, atomics_pick_##T(change.before, value, true)) \
  ATOMICS_LOOP(max, T, atomics_pick_##T(change.before, value, false))

ATOMICS_INTEGER(i32, int, uint, atomic)
ATOMICS_INTEGER(u32, uint, uint, atomic)
ATOMICS_FLOAT(f32, float, uint, atomic)

#if defined(cl_khr_int64_base_atomics) && defined(cl_khr_int64_extended_atomics)
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable
#define ATOMICS_64
ATOMICS_INTEGER(i64, long, ulong, atom)
ATOMICS_INTEGER(u64, ulong, ulong, atom)
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define ATOMICS_F64
typedef double f64;
ATOMICS_FLOAT(f64, double, ulong, atom)
#endif
#endif
