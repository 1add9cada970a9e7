// Atomics on device memory for Metal, for int, uint and float; docs/atomics.md is the contract.
// No Metal compiler has seen this file: see docs/backends.md.
#include <metal_stdlib>

namespace anybit {
namespace atomics {

// Metal's atomics are relaxed. Any other ordering gets a full fence before and after. Those exist
// from Metal 3.2 on, and before that the other orderings have no names, so none is ever dropped.
#if __METAL_VERSION__ >= 320
enum class Order { relaxed, acquire, release, acq_rel, seq_cst };
#else
enum class Order { relaxed };
#endif

template <typename T>
struct Attempt {
  T old;
  bool success;
};

template <typename T>
struct Change {
  T before;
  T after;
};

namespace detail {

inline void fence(Order order) {
#if __METAL_VERSION__ >= 320
  if (order != Order::relaxed) {
    metal::atomic_thread_fence(metal::mem_flags::mem_device, metal::memory_order_seq_cst,
                               metal::thread_scope_device);
  }
#endif
}

template <typename T>
device metal::atomic_uint* bits(device T* place) {
  static_assert(sizeof(T) == 4, "Metal's 64-bit atomics give no old value");
  return reinterpret_cast<device metal::atomic_uint*>(place);
}

// NaN wins, and -0 is below 0.
inline float pick(float a, float b, bool lesser) {
  if (metal::isnan(a) || metal::isnan(b)) return NAN;
  return (a == b ? metal::signbit(a) : a < b) == lesser ? a : b;
}

}  // namespace detail

template <typename T>
T load(device T* place, Order order) {
  detail::fence(order);
  const uint value = metal::atomic_load_explicit(detail::bits(place), metal::memory_order_relaxed);
  detail::fence(order);
  return as_type<T>(value);
}

template <typename T>
T swap(device T* place, T value, Order order) {
  detail::fence(order);
  const uint old = metal::atomic_exchange_explicit(detail::bits(place), as_type<uint>(value),
                                                   metal::memory_order_relaxed);
  detail::fence(order);
  return as_type<T>(old);
}

template <typename T>
void store(device T* place, T value, Order order) {
  swap(place, value, order);
}

// Metal has only the weak form, so a failure counts only once other bits were seen.
template <typename T>
Attempt<T> compare_and_swap(device T* place, T expected, T desired, Order order) {
  detail::fence(order);
  uint seen = as_type<uint>(expected);
  bool success = false;
  while (!success && seen == as_type<uint>(expected)) {
    success = metal::atomic_compare_exchange_weak_explicit(
        detail::bits(place), &seen, as_type<uint>(desired), metal::memory_order_relaxed,
        metal::memory_order_relaxed);
  }
  detail::fence(order);
  return {as_type<T>(seen), success};
}

// `function` is an object with an operator(): older Metal has no lambdas.
template <typename T, typename Function>
Change<T> modify(device T* place, Function function, Order order) {
  for (T before = load(place, Order::relaxed);;) {
    const T after = function(before);
    const Attempt<T> attempt = compare_and_swap(place, before, after, order);
    if (attempt.success) return {before, after};
    before = attempt.old;
  }
}

#define ANYBIT_INTEGER(name, function)                                                      \
  template <typename T>                                                                     \
  T name(device T* place, T value, Order order) {                                           \
    detail::fence(order);                                                                   \
    const T old = metal::function(reinterpret_cast<device metal::atomic<T>*>(place), value, \
                                  metal::memory_order_relaxed);                             \
    detail::fence(order);                                                                   \
    return old;                                                                             \
  }
ANYBIT_INTEGER(add, atomic_fetch_add_explicit)
ANYBIT_INTEGER(sub, atomic_fetch_sub_explicit)
ANYBIT_INTEGER(min, atomic_fetch_min_explicit)
ANYBIT_INTEGER(max, atomic_fetch_max_explicit)
ANYBIT_INTEGER(bit_and, atomic_fetch_and_explicit)
ANYBIT_INTEGER(bit_or, atomic_fetch_or_explicit)
ANYBIT_INTEGER(bit_xor, atomic_fetch_xor_explicit)
#undef ANYBIT_INTEGER

#define ANYBIT_FLOAT(name, expression)                               \
  struct name##_function {                                           \
    float value;                                                     \
    float operator()(float x) const { return expression; }           \
  };                                                                 \
  inline float name(device float* place, float value, Order order) { \
    return modify(place, name##_function{value}, order).before;      \
  }
ANYBIT_FLOAT(add, x + value)
ANYBIT_FLOAT(sub, x - value)
ANYBIT_FLOAT(min, detail::pick(x, value, true))
ANYBIT_FLOAT(max, detail::pick(x, value, false))
#undef ANYBIT_FLOAT

}  // namespace atomics
}  // namespace anybit
