// Atomics for SYCL device code, across the whole device; docs/atomics.md is the contract.
#pragma once

#include <anybit/core/atomics.hpp>
#include <sycl/sycl.hpp>

namespace anybit::sycl_atomics {

using atomics::Attempt;
using atomics::Change;
using atomics::Order;
using atomics::Word;

namespace detail {

using atomics::detail::Same;

template <class T>
auto ref(T* place) {
  return sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device>(*place);
}

constexpr sycl::memory_order native(Order order) {
  using enum sycl::memory_order;
  if (order == Order::relaxed) return relaxed;
  if (order == Order::acquire) return acquire;
  if (order == Order::release) return release;
  return order == Order::acq_rel ? acq_rel : seq_cst;
}

/// `order`, if it is relaxed or the one that is `possible`.
constexpr sycl::memory_order native(Order order, Order possible) {
  return native(order == Order::relaxed || order == possible ? order : Order::seq_cst);
}

}  // namespace detail

template <Word T>
T load(T* place, Order order = Order::seq_cst) {
  return detail::ref(place).load(detail::native(order, Order::acquire));
}

template <Word T>
void store(T* place, detail::Same<T> value, Order order = Order::seq_cst) {
  detail::ref(place).store(value, detail::native(order, Order::release));
}

/// SYCL compares floats by their bits, as the contract does.
template <Word T>
Attempt<T> compare_and_swap(T* place, detail::Same<T> expected, detail::Same<T> desired,
                            Order order = Order::seq_cst) {
  const bool success =
      detail::ref(place).compare_exchange_strong(expected, desired, detail::native(order));
  return {expected, success};
}

template <Word T, class Function>
Change<T> modify(T* place, const Function& function, Order order = Order::seq_cst) {
  Attempt<T> attempt{sycl_atomics::load(place, Order::relaxed), false};
  Change<T> change{};
  while (!attempt.success) {
    change = {attempt.old, function(attempt.old)};
    attempt = sycl_atomics::compare_and_swap(place, change.before, change.after, order);
  }
  return change;
}

#define ANYBIT_OF_REF(name, member)                                       \
  template <Word T>                                                       \
  T name(T* place, detail::Same<T> value, Order order = Order::seq_cst) { \
    return detail::ref(place).member(value, detail::native(order));       \
  }
ANYBIT_OF_REF(swap, exchange)
ANYBIT_OF_REF(add, fetch_add)
ANYBIT_OF_REF(sub, fetch_sub)
ANYBIT_OF_REF(bit_and, fetch_and)
ANYBIT_OF_REF(bit_or, fetch_or)
ANYBIT_OF_REF(bit_xor, fetch_xor)
#undef ANYBIT_OF_REF

// SYCL's own would drop a NaN.
#define ANYBIT_PICKING(name, pick)                                            \
  template <Word T>                                                           \
  T name(T* place, detail::Same<T> value, Order order = Order::seq_cst) {     \
    const auto picked = [=](T x) { return atomics::detail::pick(x, value); }; \
    return sycl_atomics::modify(place, picked, order).before;                 \
  }
ANYBIT_PICKING(min, lesser)
ANYBIT_PICKING(max, greater)
#undef ANYBIT_PICKING

}  // namespace anybit::sycl_atomics
