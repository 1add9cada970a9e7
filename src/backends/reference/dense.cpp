#include <algorithm>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {

void run(const ops::Matmul& /*op*/, In<ops::Matmul> in, const Tensor& out) {
  const std::int64_t width = out.shape().columns();  // 1 for a dot product.
  const auto b = [&](std::int64_t n, std::int64_t k) { return load(in.b, k * width + n); };
  product(in.a, b, Tensor(), out);
}

void run(const ops::AddLora& op, In<ops::AddLora> in, const Tensor& out) {
  const auto row = [](const Tensor& x, std::int64_t t) {
    return x.reshape({x.shape().rows(), x.shape().columns()}).slice(t, 1);
  };
  const auto times = [](const Tensor& x, const Tensor& matrix) {
    Tensor y = Tensor::empty(DType::f32, {1, matrix.shape().rows()});
    const auto weight = [&](std::int64_t n, std::int64_t k) {
      return load(matrix, n * x.size() + k);
    };
    product(x, weight, Tensor(), y);
    return y;
  };
  for (std::int64_t t = 0; t < in.y.shape().rows(); ++t) {
    const std::int64_t j = op.single ? 0 : ops::index_at(in.adapters, t) - 1;
    const auto own = [&](const Tensor& all) { return op.single ? all : all.slice(j, 1); };
    if (j >= 0) {
      const Tensor change = times(times(row(in.x, t), own(in.a)), own(in.b));
      run(ops::Add{}, {row(in.y, t), change}, row(out, t));
    } else {
      copy(row(in.y, t), row(out, t));
    }
  }
}

void run(const ops::Transpose& /*op*/, In<ops::Transpose> in, const Tensor& out) {
  const std::int64_t rows = in.x.shape()[0];
  const std::int64_t columns = in.x.shape()[1];
  const std::int64_t bytes = size_of(in.x.dtype());
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = 0; j < columns; ++j) {
      std::copy_n(in.x.raw() + (i * columns + j) * bytes, bytes,
                  out.raw() + (j * rows + i) * bytes);
    }
  }
}

void run(const ops::Reshape& /*op*/, In<ops::Reshape> in, const Tensor& out) {
  run(ops::Identity{}, {in.x}, out);
}

void run(const ops::Slice& op, In<ops::Slice> in, const Tensor& out) {
  const std::int64_t bytes = size_of(in.x.dtype());
  for (std::int64_t row = 0; row < in.x.shape().rows(); ++row) {
    std::copy_n(in.x.raw() + (row * in.x.shape().columns() + op.first) * bytes, op.count * bytes,
                out.raw() + row * op.count * bytes);
  }
}

void run(const ops::GatherColumns& /*op*/, In<ops::GatherColumns> in, const Tensor& out) {
  const std::int64_t width = in.x.shape().columns();
  const std::int64_t count = in.columns.size();
  const std::int64_t bytes = size_of(in.x.dtype());
  std::fill_n(out.raw(), out.bytes(), std::byte{0});
  for (std::int64_t i = 0; i < out.size(); ++i) {
    if (const std::int64_t column = ops::index_at(in.columns, i % count);
        column >= 0 && column < width)
      std::copy_n(in.x.raw() + (i / count * width + column) * bytes, bytes, out.raw() + i * bytes);
  }
}

void run(const ops::Embedding& /*op*/, In<ops::Embedding> in, const Tensor& out) {
  const std::int64_t width = in.table.shape()[1];
  for (std::int64_t t = 0; t < in.ids.size(); ++t) {
    const std::int64_t row = ops::index_at(in.ids, t);
    for (std::int64_t i = 0; i < width; ++i) {
      store(out, t * width + i, load(in.table, row * width + i));
    }
  }
}

}  // namespace anybit::reference
