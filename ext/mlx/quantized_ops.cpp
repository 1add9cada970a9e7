// The ops that read one stored matrix.
#include <algorithm>

#include "quantized_product.hpp"

namespace anybit::ext::mlx {
namespace {

void dequantize_4bit(Node n) {
  const StoredMatrix m = StoredMatrix::of_4bit(n);
  for (std::int64_t row = 0; row < m.height; row += m.rows_at_a_time())
    write(n.out(), m.expand({row, std::min(row + m.rows_at_a_time(), m.height)}), row * m.width);
}

void quantized_embedding(Node n) {
  const StoredMatrix m = StoredMatrix::of(n);
  const mx::array ids = mx::flatten(mx::astype(view(n.in("ids")), mx::int32));
  const std::int64_t count = ids.shape(0);
  for (std::int64_t row = 0; row < count; row += m.rows_at_a_time()) {
    const mx::array some = range(ids, 0, row, std::min(row + m.rows_at_a_time(), count));
    write(n.out(), m.expand({0, m.height, some}), row * m.width);
  }
}

void quantized_matmul(Node n) {
  QuantizedProduct times(StoredMatrix::of(n));
  const mx::array x = matrix(n.in("x"));
  const mx::array y =
      n.flag("backward") ? times.backward(x) : times.forward(x, 0, columns(n.out()));
  write(n.out(), plus_bias(y, n.in("bias")));
}

}  // namespace

void add_quantized_ops(Kernels& table) {
  table.insert({{"dequantize_4bit", dequantize_4bit},
                {"quantized_embedding", quantized_embedding},
                {"quantized_matmul", quantized_matmul}});
}

}  // namespace anybit::ext::mlx
