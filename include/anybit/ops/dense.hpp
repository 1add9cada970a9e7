// Ops on matrices that are not quantized.
#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// [k] · [k] → [], or [m, k] · [k, n] → [m, n].
struct Matmul {
  static constexpr std::string_view name = "matmul";
  ANYBIT_INPUTS(a, b);
  static constexpr std::array by_rows{at.a};
  static OutputTypes infer(const Types& in);
};

/// y[t, n] + x[t, k] · a[j]ᵀ · b[j]ᵀ, in f32, where each row picks one of the low-rank adapters
/// a[count, rank, k] and b[count, n, rank]: j is adapters[i] - 1. A row whose adapter is 0 stays y.
struct AddLora {
  static constexpr std::string_view name = "add_lora";
  ANYBIT_INPUTS(y, x, adapters, a, b);
  static constexpr std::array by_rows{at.y, at.x, at.adapters};
  static constexpr std::array inspects{at.adapters};
  /// All rows of y[..., n] and x[..., k] take a[rank, k] and b[n, rank]. `adapters` is left out.
  bool single = false;
  ANYBIT_ATTRIBUTES(single);
  static constexpr std::array<std::string_view, 1> additions{"single"};
  OutputTypes infer(const Types& in) const;
  void check_values(std::span<const Tensor> in) const;
};

/// [m, n] → [n, m], of any dtype.
struct Transpose {
  static constexpr std::string_view name = "transpose";
  ANYBIT_INPUTS(x);
  static OutputTypes infer(const Types& in);
};

/// A copy of x[n, ...] as [n, shape...], of any dtype.
struct Reshape {
  static constexpr std::string_view name = "reshape";
  ANYBIT_INPUTS(x);
  static constexpr std::array by_rows{at.x};
  Shape shape;
  ANYBIT_ATTRIBUTES(shape);
  OutputTypes infer(const Types& in) const;
};

/// x[..., first : first + count], of any dtype.
struct Slice {
  static constexpr std::string_view name = "slice";
  ANYBIT_INPUTS(x);
  static constexpr std::array by_rows{at.x};
  std::int64_t first = 0;
  std::int64_t count = 0;
  ANYBIT_ATTRIBUTES(count, first);
  OutputTypes infer(const Types& in) const;
};

/// x[..., columns[j]] for each j, of any dtype. A column that x does not have gives zero.
struct GatherColumns {
  static constexpr std::string_view name = "gather_columns";
  ANYBIT_INPUTS(x, columns);
  static constexpr std::array by_rows{at.x};
  static OutputTypes infer(const Types& in);
};

/// The rows of table[n, d] that ids[...] name → [..., d] in `dtype`.
struct Embedding {
  static constexpr std::string_view name = "embedding";
  ANYBIT_INPUTS(table, ids);
  static constexpr std::array by_rows{at.ids};
  static constexpr std::array inspects{at.ids};
  DType dtype = DType::f32;
  ANYBIT_ATTRIBUTES(dtype);
  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);
};

/// The output type of any product x[..., k] · W + bias[n]. Not API.
TensorType infer_product(const Operand& x, const Operand& bias, std::int64_t k, std::int64_t n);

/// Throws InvalidArgument unless each id names one of `rows` rows. Not API.
void check_rows(std::string_view op, const Tensor& ids, std::int64_t rows);

/// Element `index` of an i32 or i64 tensor.
inline std::int64_t index_at(const Tensor& ids, std::int64_t index) {
  return ids.dtype() == DType::i32 ? ids.data<std::int32_t>()[index]
                                   : ids.data<std::int64_t>()[index];
}

}  // namespace anybit::ops
#pragma GCC visibility pop
