// The basic and transformer ops as free functions over Tensor, run on `default_registry()`.
// docs/ops.md has each contract. An optional input is left out by passing `Tensor()`.
#pragma once

#include <cstdint>

#include "anybit/core/tensor.hpp"
#include "anybit/ops/op.hpp"

#pragma GCC visibility push(default)
namespace anybit {

Tensor identity(const Tensor& x);
Tensor cast(const Tensor& x, DType dtype);
Tensor relu(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor gelu(const Tensor& x, bool tanh_approximation = false);
Tensor add(const Tensor& a, const Tensor& b);
Tensor mul(const Tensor& a, const Tensor& b);

Tensor softmax(const Tensor& x, std::int64_t dim = -1);
Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps = 1e-5F);
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                  float eps = 1e-5F);

Tensor matmul(const Tensor& a, const Tensor& b);
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});
Tensor transpose(const Tensor& x);
Tensor embedding(const Tensor& table, const Tensor& ids, DType dtype = DType::f32);
/// A copy of x, with each row i of `values` combined into row index[i].
Tensor scatter_reduce(const Tensor& x, const Tensor& index, const Tensor& values,
                      Reduction reduction = Reduction::sum);

Tensor rope_table(const Tensor& positions, const Tensor& frequencies);
Tensor rope(const Tensor& x, const Tensor& table);
/// `paged_attention` for one sequence. Writes k and v into the caches, from position `start` on.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& key_cache,
                 const Tensor& value_cache, std::int32_t start,
                 const ops::PagedAttention& options = {});

}  // namespace anybit
#pragma GCC visibility pop
