// `Linear`, `Matmul4Bit` and `Matmul8Bit` are spellings of `QuantizedMatmul`. Backends that have
// the general op run them through this, and the planner goes the other way for those that lack it.
#pragma once

#include "anybit/ops/op.hpp"

namespace anybit::ops {

/// Stands for an input that a spelling does not have.
inline constexpr std::size_t kNoInput = SIZE_MAX;

using ProductPositions = QuantizedMatmul::Inputs<std::size_t>;

/// An op, and where it has each input of `QuantizedMatmul`.
template <class Spelling>
struct Product {
  Spelling op;
  ProductPositions at;
};

constexpr MatrixInputs<std::size_t> only_codes(std::size_t position) {
  return {position, kNoInput, kNoInput, kNoInput, kNoInput, kNoInput};
}

/// In the order of `QuantizedMatmul`'s inputs.
template <class T>
std::array<T, QuantizedMatmul::inputs.size()> in_order(const QuantizedMatmul::Inputs<T>& in) {
  std::array<T, QuantizedMatmul::inputs.size()> all{in.x, in.bias};
  std::ranges::copy(anybit::in_order(in.matrix), all.begin() + QuantizedMatmul::at.matrix.codes);
  return all;
}

inline StoredMatrix matrix_at(std::span<const Tensor> in, const MatrixInputs<std::size_t>& at) {
  return transformed(at, [&](std::size_t i) -> const Tensor& { return tensor_at(in, i); });
}

/// The general form of a valid node, if it is a product in any spelling.
std::optional<Product<QuantizedMatmul>> as_general_product(const Op& op, InputTypes inputs);
/// The older spelling that takes the same tensors, if there is one.
std::optional<Product<Op>> as_older_product(const QuantizedMatmul& op, InputTypes inputs);

/// The op that is this activation, which is not `none`; and the other way round.
Op op_of(Activation activation);
Activation activation_of(const Op& op);

}  // namespace anybit::ops
