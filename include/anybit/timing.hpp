// Times products on random weights, for `anybit check --time`, `anybit bench` and the GPU bundle.
// Nothing in this file is API.
#pragma once

#include "anybit/core/function_ref.hpp"
#include "anybit/runtime/executor.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// Integers take any value, and floats lie evenly between ±size.
Tensor random_tensor(const TensorType& type, std::uint64_t seed, float size = 1);

/// The median time of `work`, which runs at least three times, after `warm_ups` that do not count.
double median_seconds(int warm_ups, FunctionRef<void()> work);

/// Products that each take the result of the one before, with a matrix and then with one of its
/// transposed shape. The weights are packed once, as in a model.
class ProductChain {
 public:
  static constexpr std::int64_t kMostRows = 256;

  /// `floats` is as in `storage_types`. There are copies of the two matrices for `total_bytes`, so
  /// that no cache holds them; with 0, there is one of each.
  ProductChain(const Registry& registry, const ops::QuantizedMatmul& op, DType floats,
               std::size_t total_bytes);

  /// Of one matrix.
  double bytes() const { return static_cast<double>(bytes_); }
  /// Whether this backend runs the products.
  bool runs_on(const Backend& backend) const;

  struct Run {
    /// Of one product.
    double seconds;
    /// f32[rows, 1]: one result for each row, which depends on all that row's products.
    Tensor results;
  };
  Run run(std::int64_t rows) const;

 private:
  std::size_t bytes_ = 0;
  std::size_t length_;
  std::shared_ptr<const Plan> plan_;
};

}  // namespace anybit
#pragma GCC visibility pop
