#include <algorithm>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {

void run(const ops::Matmul& /*op*/, Tensors in, Tensors out) {
  const std::int64_t width = out[0].shape().columns();  // 1 for a dot product.
  const auto b = [&](std::int64_t n, std::int64_t k) { return load(in[1], k * width + n); };
  product(in[0], b, Tensor(), out[0]);
}

void run(const ops::Linear& /*op*/, Tensors in, Tensors out) {
  const std::int64_t depth = in[1].shape()[1];
  const auto weight = [&](std::int64_t n, std::int64_t k) { return load(in[1], n * depth + k); };
  product(in[0], weight, in[2], out[0]);
}

void run(const ops::Transpose& /*op*/, Tensors in, Tensors out) {
  const std::int64_t rows = in[0].shape()[0];
  const std::int64_t columns = in[0].shape()[1];
  const std::int64_t bytes = size_of(in[0].dtype());
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = 0; j < columns; ++j) {
      std::copy_n(in[0].raw() + (i * columns + j) * bytes, bytes,
                  out[0].raw() + (j * rows + i) * bytes);
    }
  }
}

void run(const ops::Reshape& /*op*/, Tensors in, Tensors out) { run(ops::Identity{}, in, out); }

void run(const ops::Slice& op, Tensors in, Tensors out) {
  const std::int64_t bytes = size_of(in[0].dtype());
  for (std::int64_t row = 0; row < in[0].shape().rows(); ++row) {
    std::copy_n(in[0].raw() + (row * in[0].shape().columns() + op.first) * bytes, op.count * bytes,
                out[0].raw() + row * op.count * bytes);
  }
}

void run(const ops::Embedding& /*op*/, Tensors in, Tensors out) {
  const std::int64_t width = in[0].shape()[1];
  for (std::int64_t t = 0; t < in[1].size(); ++t) {
    const std::int64_t row = ops::index_at(in[1], t);
    for (std::int64_t i = 0; i < width; ++i) {
      store(out[0], t * width + i, load(in[0], row * width + i));
    }
  }
}

}  // namespace anybit::reference
