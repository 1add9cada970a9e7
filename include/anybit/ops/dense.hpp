// Ops on matrices that are not quantized.
#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// [k] · [k] → [], or [m, k] · [k, n] → [m, n].
struct Matmul {
  static constexpr std::string_view name = "matmul";
  static constexpr std::array inputs{"a", "b"};
  static OutputTypes infer(const Operands& in);
};

/// x[..., k] · weight[n, k]ᵀ + bias[n] → [..., n]. The weight and the optional bias may have any
/// floating-point dtype; the output has that of x.
struct Linear {
  static constexpr std::string_view name = "linear";
  static constexpr std::array inputs{"x", "weight", "bias"};
  static OutputTypes infer(const Operands& in);
};

/// [m, n] → [n, m], of any dtype.
struct Transpose {
  static constexpr std::string_view name = "transpose";
  static constexpr std::array inputs{"x"};
  static OutputTypes infer(const Operands& in);
};

/// A copy of x[n, ...] as [n, shape...], of any dtype.
struct Reshape {
  static constexpr std::string_view name = "reshape";
  static constexpr std::array inputs{"x"};
  Shape shape;
  OutputTypes infer(const Operands& in) const;
};

/// x[..., first : first + count], of any dtype.
struct Slice {
  static constexpr std::string_view name = "slice";
  static constexpr std::array inputs{"x"};
  std::int64_t first = 0;
  std::int64_t count = 0;
  OutputTypes infer(const Operands& in) const;
};

/// The rows of table[n, d] that ids[...] name → [..., d] in `dtype`.
struct Embedding {
  static constexpr std::string_view name = "embedding";
  static constexpr std::array inputs{"table", "ids"};
  static constexpr std::array<std::size_t, 1> inspects{1};
  DType dtype = DType::f32;
  OutputTypes infer(const Operands& in) const;
  static void check_values(std::span<const Tensor> in);
};

/// The output type of any product x[..., k] · W + bias[n], where x is input 0.
TensorType infer_product(const Operands& in, std::int64_t k, std::int64_t n, std::size_t bias);

/// Element `index` of an i32 or i64 tensor.
inline std::int64_t index_at(const Tensor& ids, std::int64_t index) {
  return ids.dtype() == DType::i32 ? ids.data<std::int32_t>()[index]
                                   : ids.data<std::int64_t>()[index];
}

}  // namespace anybit::ops
#pragma GCC visibility pop
