// Atomics for CUDA device code, across the whole device; docs/atomics.md is the contract.
#ifndef ANYBIT_CUDA_ATOMICS_CUH
#define ANYBIT_CUDA_ATOMICS_CUH

#include <cuda/atomic>
#include <cuda/std/limits>
#include <cuda/std/type_traits>

namespace anybit::cuda_atomics {

/// An ordering that an operation cannot have, such as a load that releases, becomes `seq_cst`.
enum class Order { relaxed, acquire, release, acq_rel, seq_cst };

template <class T>
struct Attempt {
  T old;
  bool success;
};

template <class T>
struct Change {
  T before;
  T after;
};

namespace detail {

template <class T>
using Same = typename cuda::std::enable_if<sizeof(T) == 4 || sizeof(T) == 8, T>::type;

template <class T>
using Ref = cuda::atomic_ref<T, cuda::thread_scope_device>;

template <class T>
using Bits = cuda::std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

template <class T>
__device__ Bits<T> bits_of(T value) {
  Bits<T> bits;
  memcpy(&bits, &value, sizeof(T));
  return bits;
}

__device__ inline cuda::memory_order native(Order order) {
  if (order == Order::relaxed) return cuda::memory_order_relaxed;
  if (order == Order::acquire) return cuda::memory_order_acquire;
  if (order == Order::release) return cuda::memory_order_release;
  return order == Order::acq_rel ? cuda::memory_order_acq_rel : cuda::memory_order_seq_cst;
}

/// `order`, if it is relaxed or the one that is `possible`.
__device__ inline cuda::memory_order native(Order order, Order possible) {
  return native(order == Order::relaxed || order == possible ? order : Order::seq_cst);
}

/// NaN wins, and -0 is below 0.
template <class T>
__device__ T pick(T a, T b, bool lesser) {
  if (isnan(a) || isnan(b)) return cuda::std::numeric_limits<T>::quiet_NaN();
  return (a == b ? static_cast<bool>(signbit(a)) : a < b) == lesser ? a : b;
}

}  // namespace detail

template <class T>
__device__ T load(T* place, Order order = Order::seq_cst) {
  return detail::Ref<T>(*place).load(detail::native(order, Order::acquire));
}

template <class T>
__device__ void store(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  detail::Ref<T>(*place).store(value, detail::native(order, Order::release));
}

template <class T>
__device__ Attempt<T> compare_and_swap(T* place, detail::Same<T> expected, detail::Same<T> desired,
                                       Order order = Order::seq_cst) {
  // On the bits, so that a NaN can be found and -0 is not taken for 0.
  using Bits = detail::Bits<T>;
  Bits seen = detail::bits_of(expected);
  const bool success =
      detail::Ref<Bits>(*reinterpret_cast<Bits*>(place))
          .compare_exchange_strong(seen, detail::bits_of(desired), detail::native(order));
  memcpy(&expected, &seen, sizeof(T));
  return {expected, success};
}

template <class T, class Function>
__device__ Change<T> modify(T* place, const Function& function, Order order = Order::seq_cst) {
  for (T before = load(place, Order::relaxed);;) {
    const T after = function(before);
    // Most minima change nothing. If all were stored, a large card's threads would queue for
    // minutes.
    if (order == Order::relaxed && detail::bits_of(after) == detail::bits_of(before))
      return {before, after};
    const Attempt<T> attempt = compare_and_swap(place, before, after, order);
    if (attempt.success) return {before, after};
    before = attempt.old;
  }
}

#define ANYBIT_NATIVE(name, member)                                                  \
  template <class T>                                                                 \
  __device__ T name(T* place, detail::Same<T> value, Order order = Order::seq_cst) { \
    return detail::Ref<T>(*place).member(value, detail::native(order));              \
  }
ANYBIT_NATIVE(swap, exchange)
// The hardware's sum of f32 flushes subnormal numbers to zero.
ANYBIT_NATIVE(add, fetch_add)
ANYBIT_NATIVE(sub, fetch_sub)
ANYBIT_NATIVE(bit_and, fetch_and)
ANYBIT_NATIVE(bit_or, fetch_or)
ANYBIT_NATIVE(bit_xor, fetch_xor)
#undef ANYBIT_NATIVE

template <class T>
__device__ T min(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  if constexpr (cuda::std::is_integral_v<T>) {
    return detail::Ref<T>(*place).fetch_min(value, detail::native(order));
  } else {
    return modify(place, [=](T x) { return detail::pick(x, value, true); }, order).before;
  }
}

template <class T>
__device__ T max(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  if constexpr (cuda::std::is_integral_v<T>) {
    return detail::Ref<T>(*place).fetch_max(value, detail::native(order));
  } else {
    return modify(place, [=](T x) { return detail::pick(x, value, false); }, order).before;
  }
}

}  // namespace anybit::cuda_atomics

#endif
