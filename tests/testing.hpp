// What every C++ test uses.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

#include "anybit/anybit.hpp"
#include "core/temporary_folder.hpp"

// GCC and Clang say so in different ways.
#ifndef __has_feature
#define __has_feature(name) 0  // NOLINT(bugprone-reserved-identifier)
#endif
#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#define ANYBIT_TSAN
#endif
#if defined(ANYBIT_TSAN) || defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define ANYBIT_SANITIZED
#endif

namespace anybit {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::Pointwise;

/// Matches a callable that throws `Exception` with `text` in its message.
template <class Exception>
auto fails_with(const std::string& text) {
  return testing::ThrowsMessage<Exception>(HasSubstr(text));
}

inline Tensor floats(const std::vector<float>& values) { return Tensor::from(values); }
inline Tensor floats(const std::vector<float>& values, const Shape& shape) {
  return Tensor::from(values, shape);
}
inline Tensor ints(const std::vector<std::int32_t>& values) { return Tensor::from(values); }
inline std::vector<float> values_of(const Tensor& tensor) {
  return cast(tensor, DType::f32).to_vector<float>();
}

inline Tensor random_floats(const Shape& shape, unsigned seed, float deviation = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  Tensor result = Tensor::empty(DType::f32, shape);
  for (float& value : result.span<float>()) value = normal(random);
  return result;
}

inline bool same_bits(const Tensor& a, const Tensor& b) {
  return a.size() == b.size() && a.dtype() == b.dtype() &&
         std::equal(a.raw(), a.raw() + a.bytes(), b.raw());
}

/// `quantized_matmul` for these weights.
inline ops::QuantizedMatmul product_of(const Tensor& weights) { return {.shape = weights.shape()}; }
inline ops::QuantizedMatmul product_of(const Quantized4Bit& weights,
                                       Precision precision = Precision::exact,
                                       bool backward = false) {
  return {format_of(weights.type, weights.blocksize), weights.shape, precision, backward};
}

/// The inputs of `paged_attention` for one sequence, whose first row is at `start`.
inline std::vector<Tensor> one_sequence(const Tensor& q, const Tensor& k, const Tensor& v,
                                        const Tensor& keys, const Tensor& values,
                                        std::int32_t start) {
  std::vector<std::int32_t> positions(static_cast<std::size_t>(q.shape()[0]));
  std::vector<std::int32_t> pages(static_cast<std::size_t>(keys.shape()[0]));
  std::iota(positions.begin(), positions.end(), start);
  std::iota(pages.begin(), pages.end(), 0);
  return {q,
          k,
          v,
          keys,
          values,
          ints(positions),
          Tensor::zeros(DType::i32, {q.shape()[0]}),
          Tensor::from(pages, {1, keys.shape()[0]})};
}

/// A registry with the cpu backend on one instruction set, and nothing to fall back on.
inline Registry only_cpu(const std::string& target) {
  Registry registry;
  registry.add(make_cpu_backend(target), 0);
  return registry;
}

/// Calls a setter that returns the previous value, and undoes it at the end of the scope.
class ScopedLimit {
 public:
  ScopedLimit(std::size_t (*set)(std::size_t), std::size_t limit)
      : set_(set), previous_(set(limit)) {}
  ~ScopedLimit() { set_(previous_); }

 private:
  std::size_t (*set_)(std::size_t);
  std::size_t previous_;
};

struct ScopedThreads {
  explicit ScopedThreads(int threads) { set_num_threads(threads); }
  ~ScopedThreads() { set_num_threads(0); }
};

/// While it lives, counts how often this thread hands work to others and waits for it.
class ForkJoins final : public Scheduler {
 public:
  explicit ForkJoins(int threads) : threads_(threads), scope_(*this) {}
  int threads() const override { return threads_; }
  void run(int threads, FunctionRef<void(int)> work) override {
    ++count;
    most_threads = std::max(most_threads, threads);
    run_on_own_pool(threads, work);
  }

  int count = 0;
  /// A job asks for no more threads than it has tasks.
  int most_threads = 0;

 private:
  int threads_;
  SchedulerScope scope_;
};

inline bool has_simd() { return cpu_targets().front() != "none"; }

}  // namespace anybit
