#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "anybit/core/tensor.hpp"

namespace anybit::cpu {

/// Finds the nearest entry of a codebook for values in [-1, 1], with one table lookup.
///
/// A float's *key* is an integer in the same order: its magnitude's bits above `floor`, inverted if
/// it is negative. The top half of the key selects a bucket, which holds at most one boundary
/// between two entries, so comparing the low halves decides. A bucket is:
///
///   low half of the boundary's key << 16 | the code above it << 8 | the code up to it
struct CodeSearch {
  explicit CodeSearch(const Tensor& codebook);
  /// Building one takes longer than coding a small tensor, so each thread keeps its last few.
  static std::shared_ptr<const CodeSearch> of(const Tensor& codebook);

  std::array<float, 256> entries{};
  std::int32_t floor = 0;
  /// The bucket of key 0 is in the middle. Empty if boundaries lie too close for the buckets, or at
  /// zero; then a binary search is left.
  std::vector<std::int32_t> buckets;

  /// A value takes `codes[i]`, where i counts the boundaries below it. Both are padded.
  std::array<float, 256> boundaries{};
  std::array<std::int32_t, 256> codes{};

 private:
  void fill_buckets();
};

}  // namespace anybit::cpu
