// Each update goes to one of four slots, and records what it found there.

enum { kAddOne, kSubOne, kLeast, kMost, kSwap, kRetry, kModify, kReplace, kAnd, kOr, kXor };

#define CONTEND(T, more)                                                                      \
  DEVICE T update_##T(GLOBAL T* slot, T value, i64 what, i64 strong) {                        \
    T old = ATOMIC(load, T)(slot, strong ? ACQUIRE : RELAXED);                                \
    if (what == kAddOne) old = ATOMIC(add, T)(slot, 1, strong ? SEQ_CST : RELAXED);           \
    if (what == kSubOne) old = ATOMIC(sub, T)(slot, 1, strong ? RELEASE : RELAXED);           \
    if (what == kLeast) old = ATOMIC(min, T)(slot, value, strong ? ACQ_REL : RELAXED);        \
    if (what == kMost) old = ATOMIC(max, T)(slot, value, strong ? ACQUIRE : RELAXED);         \
    if (what == kSwap) old = ATOMIC(swap, T)(slot, value, strong ? ACQ_REL : RELAXED);        \
    if (what == kReplace) ATOMIC(store, T)(slot, value, strong ? RELEASE : RELAXED);          \
    while (what == kRetry) {                                                                  \
      const ATTEMPT(T) attempt =                                                              \
          ATOMIC(compare_and_swap, T)(slot, old, old + 1, strong ? SEQ_CST : RELAXED);        \
      if (attempt.success) break;                                                             \
      /* A strong one fails only for another value. */                                        \
      if (attempt.old == old) return 0;                                                       \
      old = attempt.old;                                                                      \
    }                                                                                         \
    if (what == kModify) {                                                                    \
      CHANGE(T) change;                                                                       \
      MODIFY(T, change, slot, change.before + 1, strong ? SEQ_CST : RELAXED);                 \
      old = change.after - change.before == 1 ? change.before : 0;                            \
    }                                                                                         \
    more(T);                                                                                  \
    return old;                                                                               \
  }                                                                                           \
  KERNEL(contend_##T, (TENSOR(slots), TENSOR(values), TENSOR(seen), i64 updates, i64 threads, \
                       i64 what, i64 strong)) {                                               \
    OPEN(slots);                                                                              \
    OPEN(values);                                                                             \
    OPEN(seen);                                                                               \
    for (i64 i = global_id(); i < updates; i += threads)                                      \
      AS(T, seen)[i] = update_##T(AS(T, slots) + i % 4, AS(T, values)[i], what, strong);      \
  }

#define BITS(T)                                                                        \
  if (what == kAnd) old = ATOMIC(bit_and, T)(slot, value, strong ? SEQ_CST : RELAXED); \
  if (what == kOr) old = ATOMIC(bit_or, T)(slot, value, strong ? SEQ_CST : RELAXED);   \
  if (what == kXor) old = ATOMIC(bit_xor, T)(slot, value, strong ? SEQ_CST : RELAXED)
#define NO_BITS(T)

CONTEND(i32, BITS)
CONTEND(u32, BITS)
CONTEND(f32, NO_BITS)
#ifdef ATOMICS_64
CONTEND(i64, BITS)
CONTEND(u64, BITS)
#endif
#ifdef ATOMICS_F64
CONTEND(f64, NO_BITS)
#endif
