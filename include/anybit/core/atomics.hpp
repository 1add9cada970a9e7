// Atomics on ordinary memory, for 32- and 64-bit integers and floats.
//
// CUDA, SYCL, OpenCL C and Metal have the same words, each in a header of its extension.
// docs/atomics.md is the contract for all four.
#pragma once

#include <atomic>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace anybit::atomics {

/// An ordering that an operation cannot have, such as a load that releases, becomes `seq_cst`.
enum class Order : std::uint8_t { relaxed, acquire, release, acq_rel, seq_cst };

template <class T>
concept Word = std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8);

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
using Same = std::type_identity_t<T>;

constexpr int native(Order order) {
  switch (order) {
    case Order::relaxed:
      return __ATOMIC_RELAXED;
    case Order::acquire:
      return __ATOMIC_ACQUIRE;
    case Order::release:
      return __ATOMIC_RELEASE;
    case Order::acq_rel:
      return __ATOMIC_ACQ_REL;
    default:
      return __ATOMIC_SEQ_CST;
  }
}

/// `order`, if it is relaxed or the one that is `possible`.
constexpr int native(Order order, Order possible) {
  return native(order == Order::relaxed || order == possible ? order : Order::seq_cst);
}

/// IEEE 754's `minimum`: NaN wins, and -0 is below 0. So the order of updates does not matter.
template <class T>
T lesser(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
    if (a == b) return std::signbit(a) ? a : b;
  }
  return b < a ? b : a;
}

template <class T>
T greater(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
    if (a == b) return std::signbit(a) ? b : a;
  }
  return b > a ? b : a;
}

}  // namespace detail

// The compiler's built-ins, because Apple's standard library long lacked std::atomic_ref.

template <Word T>
T load(const T* place, Order order = Order::seq_cst) {
  T value;
  __atomic_load(place, &value, detail::native(order, Order::acquire));
  return value;
}

template <Word T>
void store(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  __atomic_store(place, &value, detail::native(order, Order::release));
}

/// This and the arithmetic below give the old value.
template <Word T>
T swap(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  T old;
  __atomic_exchange(place, &value, &old, detail::native(order));
  return old;
}

/// Compares bits, and fails only if they differ.
template <Word T>
Attempt<T> compare_and_swap(T* place, detail::Same<T> expected, detail::Same<T> desired,
                            Order order = Order::seq_cst) {
  // A failure only loads, so it has the part of the ordering that a load can have.
  const Order failure = order == Order::acq_rel   ? Order::acquire
                        : order == Order::release ? Order::relaxed
                                                  : order;
  const bool success = __atomic_compare_exchange(place, &expected, &desired, /*weak=*/false,
                                                 detail::native(order), detail::native(failure));
  return {expected, success};
}

/// Replaces the value x with `function(x)`. Under contention the function is called again.
template <Word T, std::invocable<T> Function>
Change<T> modify(T* place, const Function& function, Order order = Order::seq_cst) {
  for (T before = load(place, Order::relaxed);;) {
    const T after = function(before);
    const Attempt<T> attempt = compare_and_swap(place, before, after, order);
    if (attempt.success) return {before, after};
    before = attempt.old;
  }
}

/// Integers wrap around.
template <Word T>
T add(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  if constexpr (std::is_integral_v<T>) {
    return __atomic_fetch_add(place, value, detail::native(order));
  } else {
    return modify(place, [=](T x) { return x + value; }, order).before;
  }
}

template <Word T>
T sub(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  if constexpr (std::is_integral_v<T>) {
    return __atomic_fetch_sub(place, value, detail::native(order));
  } else {
    return modify(place, [=](T x) { return x - value; }, order).before;
  }
}

template <Word T>
T min(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  return modify(place, [=](T x) { return detail::lesser(x, value); }, order).before;
}

template <Word T>
T max(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  return modify(place, [=](T x) { return detail::greater(x, value); }, order).before;
}

template <Word T>
  requires std::integral<T>
T bit_and(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  return __atomic_fetch_and(place, value, detail::native(order));
}

template <Word T>
  requires std::integral<T>
T bit_or(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  return __atomic_fetch_or(place, value, detail::native(order));
}

template <Word T>
  requires std::integral<T>
T bit_xor(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  return __atomic_fetch_xor(place, value, detail::native(order));
}

}  // namespace anybit::atomics
