#include "anybit/functions.hpp"

#include <numeric>

#include "api/call.hpp"
#include "core/text.hpp"

namespace anybit {

Tensor identity(const Tensor& x) { return call(ops::Identity{}, {x})[0]; }
Tensor cast(const Tensor& x, DType dtype) { return call(ops::Cast{dtype}, {x})[0]; }
Tensor relu(const Tensor& x) { return call(ops::Relu{}, {x})[0]; }
Tensor silu(const Tensor& x) { return call(ops::Silu{}, {x})[0]; }
Tensor add(const Tensor& a, const Tensor& b) { return call(ops::Add{}, {a, b})[0]; }
Tensor mul(const Tensor& a, const Tensor& b) { return call(ops::Mul{}, {a, b})[0]; }
Tensor softmax(const Tensor& x, std::int64_t dim) { return call(ops::Softmax{dim}, {x})[0]; }
Tensor matmul(const Tensor& a, const Tensor& b) { return call(ops::Matmul{}, {a, b})[0]; }
Tensor transpose(const Tensor& x) { return call(ops::Transpose{}, {x})[0]; }
Tensor rope(const Tensor& x, const Tensor& table) { return call(ops::Rope{}, {x, table})[0]; }

Tensor gelu(const Tensor& x, bool tanh_approximation) {
  return call(ops::Gelu{.tanh_approximation = tanh_approximation}, {x})[0];
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps) {
  return call(ops::RmsNorm{eps}, {x, weight})[0];
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps) {
  return call(ops::LayerNorm{eps}, {x, weight, bias})[0];
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return call(ops::QuantizedMatmul{.shape = weight.shape()}, {x, bias, weight})[0];
}

Tensor embedding(const Tensor& table, const Tensor& ids, DType dtype) {
  return call(ops::Embedding{dtype}, {table, ids})[0];
}

Tensor scatter_reduce(const Tensor& x, const Tensor& index, const Tensor& values,
                      Reduction reduction) {
  return call(ops::ScatterReduce{reduction}, {x, index, values})[0];
}

Tensor rope_table(const Tensor& positions, const Tensor& frequencies) {
  return call(ops::RopeTable{}, {positions, frequencies})[0];
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& key_cache,
                 const Tensor& value_cache, std::int32_t start,
                 const ops::PagedAttention& options) {
  const auto count_of = [](const Tensor& x) { return x.shape().rank() == 0 ? 0 : x.shape()[0]; };
  const std::int64_t tokens = count_of(q);
  const std::int64_t pages = count_of(key_cache);
  if (start < 0 || start + tokens > pages * ops::kPageTokens) {
    throw InvalidArgument(concat("attention: start is ", start, ", but ", tokens,
                                 " tokens from there do not fit a cache of ",
                                 pages * ops::kPageTokens));
  }
  const auto counting = [](const Shape& shape, std::int32_t first) {
    Tensor numbers = Tensor::empty(DType::i32, shape);
    std::iota(numbers.data<std::int32_t>(), numbers.data<std::int32_t>() + shape.size(), first);
    return numbers;
  };
  return call(options, {q, k, v, key_cache, value_cache, counting({tokens}, start),
                        Tensor::zeros(DType::i32, {tokens}), counting({1, pages}, 0)})[0];
}

}  // namespace anybit
