#include "capi/boundary.hpp"

using namespace anybit;
using namespace anybit::capi;

int anybit_identity(anybit_tensor** res, const anybit_tensor* x) {
  return give(res, [&] { return identity(unwrap(x)); });
}

int anybit_cast(anybit_tensor** res, const anybit_tensor* x, int dtype) {
  return give(res, [&] { return cast(unwrap(x), to_dtype(dtype)); });
}

int anybit_relu(anybit_tensor** res, const anybit_tensor* x) {
  return give(res, [&] { return relu(unwrap(x)); });
}

int anybit_silu(anybit_tensor** res, const anybit_tensor* x) {
  return give(res, [&] { return silu(unwrap(x)); });
}

int anybit_gelu(anybit_tensor** res, const anybit_tensor* x, bool tanh_approximation) {
  return give(res, [&] { return gelu(unwrap(x), tanh_approximation); });
}

int anybit_add(anybit_tensor** res, const anybit_tensor* a, const anybit_tensor* b) {
  return give(res, [&] { return add(unwrap(a), unwrap(b)); });
}

int anybit_mul(anybit_tensor** res, const anybit_tensor* a, const anybit_tensor* b) {
  return give(res, [&] { return mul(unwrap(a), unwrap(b)); });
}

int anybit_softmax(anybit_tensor** res, const anybit_tensor* x, int64_t dim) {
  return give(res, [&] { return softmax(unwrap(x), dim); });
}

int anybit_rms_norm(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* weight,
                    float eps) {
  return give(res, [&] { return rms_norm(unwrap(x), unwrap(weight), eps); });
}

int anybit_layer_norm(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* weight,
                      const anybit_tensor* bias, float eps) {
  return give(res, [&] { return layer_norm(unwrap(x), unwrap(weight), unwrap(bias), eps); });
}

int anybit_matmul(anybit_tensor** res, const anybit_tensor* a, const anybit_tensor* b) {
  return give(res, [&] { return matmul(unwrap(a), unwrap(b)); });
}

int anybit_linear(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* weight,
                  const anybit_tensor* bias) {
  return give(res, [&] { return linear(unwrap(x), unwrap(weight), unwrap(bias)); });
}

int anybit_transpose(anybit_tensor** res, const anybit_tensor* x) {
  return give(res, [&] { return transpose(unwrap(x)); });
}

int anybit_embedding(anybit_tensor** res, const anybit_tensor* table, const anybit_tensor* ids,
                     int dtype) {
  return give(res, [&] { return embedding(unwrap(table), unwrap(ids), to_dtype(dtype)); });
}

int anybit_scatter_reduce(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* index,
                          const anybit_tensor* values, int reduction) {
  return give(res, [&] {
    return scatter_reduce(unwrap(x), unwrap(index), unwrap(values),
                          to_enum(reduction, Reduction::bit_xor, "reduction"));
  });
}

int anybit_rope_table(anybit_tensor** res, const anybit_tensor* positions,
                      const anybit_tensor* frequencies) {
  return give(res, [&] { return rope_table(unwrap(positions), unwrap(frequencies)); });
}

int anybit_rope(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* table) {
  return give(res, [&] { return rope(unwrap(x), unwrap(table)); });
}

int anybit_attention(anybit_tensor** res, const anybit_tensor* q, const anybit_tensor* k,
                     const anybit_tensor* v, anybit_tensor* key_cache, anybit_tensor* value_cache,
                     int32_t start, float scale, int64_t window) {
  return give(res, [&] {
    return attention(unwrap(q), unwrap(k), unwrap(v), unwrap(key_cache), unwrap(value_cache), start,
                     {scale == 0 ? std::nullopt : std::optional(scale), window});
  });
}
