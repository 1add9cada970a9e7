// What the planner and the kernels share about products: where their inputs are, and the ops that
// a fused one's activation stands for.
#pragma once

#include "anybit/ops/op.hpp"

namespace anybit::ops {

/// The position of an input that a node does not have.
inline constexpr std::size_t kNoInput = SIZE_MAX;

using ProductPositions = QuantizedMatmul::Inputs<std::size_t>;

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

/// For an activation that is not `none`.
inline Op op_of(Activation activation) {
  if (activation == Activation::relu) return Relu{};
  if (activation == Activation::silu) return Silu{};
  return Gelu{.tanh_approximation = activation == Activation::gelu_tanh};
}

inline Activation activation_of(const Op& op) {
  if (const auto* gelu = std::get_if<Gelu>(&op))
    return gelu->tanh_approximation ? Activation::gelu_tanh : Activation::gelu;
  if (std::holds_alternative<Silu>(op)) return Activation::silu;
  return std::holds_alternative<Relu>(op) ? Activation::relu : Activation::none;
}

}  // namespace anybit::ops
