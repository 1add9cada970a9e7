#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {

void run(const ops::QuantizeBlockInt8& /*op*/, Tensors in, Tensors out) {
  const Tensor& x = in[0];
  const std::int64_t width = x.shape()[1];
  auto* absmax = out[1].data<float>();
  for (std::int64_t row = 0; row < x.size(); row += width) {
    for (std::int64_t first = row; first < row + width; first += ops::kInt8Block, ++absmax) {
      const std::int64_t last = std::min(first + ops::kInt8Block, row + width);
      *absmax = absmax_of(x, first, last);
      for (std::int64_t i = first; i < last; ++i) {
        const float scaled = static_cast<float>(load(x, i)) * inverse_absmax(*absmax);
        store(out[0], i, std::nearbyint(scaled * 127));
      }
    }
  }
}

void run(const ops::MatmulBlockInt8& /*op*/, Tensors in, Tensors out) {
  const Tensor& codes = in[2];
  const Tensor& absmax = in[3];
  const auto weight = [&](std::int64_t n, std::int64_t k) {
    return load(codes, n * codes.shape()[1] + k) / 127 *
           load(absmax, n * absmax.shape()[1] + k / ops::kInt8Block);
  };
  product(in[0], weight, in[1], out[0]);
}

}  // namespace anybit::reference
