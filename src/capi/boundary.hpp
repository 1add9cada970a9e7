// Crossing between C and C++: exceptions become statuses, and pointers and enums are checked.
#pragma once

#include <array>
#include <memory>
#include <utility>

#include "anybit.h"
#include "anybit/anybit.hpp"
#include "core/text.hpp"

struct anybit_tensor {
  anybit::Tensor tensor;
};

namespace anybit::capi {

/// Runs `body`, and turns what it throws into a status and this thread's last error.
int guard(FunctionRef<void()> body) noexcept;

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw InvalidArgument(concat(name, " is NULL"));
  return *pointer;
}

/// NULL is an input left out, so the op itself names one that it needs.
inline Tensor unwrap(const anybit_tensor* handle) {
  return handle != nullptr ? handle->tensor : Tensor();
}

template <class Enum>
Enum to_enum(int value, Enum last, const char* name) {
  if (value < 0 || value > static_cast<int>(last)) {
    throw InvalidArgument(
        concat(name, " is ", value, ", but must be from 0 to ", static_cast<int>(last)));
  }
  return static_cast<Enum>(value);
}

inline DType to_dtype(int value) { return to_enum(value, DType::i64, "dtype"); }
inline Precision to_precision(int value) { return to_enum(value, Precision::fastest, "precision"); }
Shape to_shape(const std::int64_t* dims, std::size_t rank);

/// Hands tensors to the caller, all or none. An undefined one becomes NULL.
template <std::size_t N>
void hand_over(const std::array<anybit_tensor**, N>& places, const std::array<Tensor, N>& tensors) {
  std::array<std::unique_ptr<anybit_tensor>, N> handles;
  for (std::size_t i = 0; i < N; ++i) {
    required(places[i], "a result");
    if (tensors[i].defined())
      handles[i] = std::make_unique<anybit_tensor>(anybit_tensor{tensors[i]});
  }
  for (std::size_t i = 0; i < N; ++i) *places[i] = handles[i].release();
}

/// The body of a C function with one result: `*res = compute()`.
template <class T, class Compute>
int give(T* res, const Compute& compute) noexcept {
  return guard([&] {
    required(res, "res");
    if constexpr (std::is_same_v<T, anybit_tensor*>) {
      hand_over<1>({res}, {compute()});
    } else {
      *res = compute();
    }
  });
}

inline void free_all(std::initializer_list<anybit_tensor**> places) {
  for (anybit_tensor** place : places) delete std::exchange(*place, nullptr);
}

}  // namespace anybit::capi
