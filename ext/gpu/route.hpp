// The ways to compute x · Wᵀ. Which one a product takes never depends on the rows of x.
#pragma once

#include "gpu/matrix.hpp"

namespace anybit::ext::gpu {

struct Route {
  /// The kernel that writes x, after its norm, into the scratch memory in this route's own order.
  const char* spread_kernel;
  void (*multiply)(Driver& gpu, const Tensor& spread, std::int64_t rows, const Matrix& matrix,
                   const Ending& ending);
};

/// The one on NVIDIA's tensor cores. Null if the device or the matrix does not allow it.
const Route* tensor_core_route(Features features, const Matrix& matrix);

}  // namespace anybit::ext::gpu
