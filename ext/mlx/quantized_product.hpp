// Products with a stored matrix. Evenly spaced codes and MXFP4 go through MLX's own quantized
// product, as they are stored. Other weights are expanded to floats, a bounded number at a time.
#pragma once

#include "stored_matrix.hpp"

namespace anybit::ext::mlx {

/// The bound on expanded weights holds over all the products that one object gives.
class QuantizedProduct {
 public:
  explicit QuantizedProduct(const StoredMatrix& matrix) : matrix_(matrix) {}

  /// x · Wᵀ, where W is rows [first, last) of the matrix.
  mx::array forward(const mx::array& x, std::int64_t first, std::int64_t last);
  /// x · W, where W is the whole matrix.
  mx::array backward(const mx::array& x);

 private:
  /// If these rows would pass the bound, it first evaluates `pending_`.
  mx::array expand(std::int64_t first, std::int64_t last);

  StoredMatrix matrix_;
  /// Products that are not evaluated yet, and how many expanded weights they keep alive.
  std::vector<mx::array> pending_;
  std::int64_t pending_weights_ = 0;
};

}  // namespace anybit::ext::mlx
