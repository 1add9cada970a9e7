// The weights of a product, in the form that kernels/weights.cl takes.
#pragma once

#include <anybit/ops/format.hpp>

#include "gpu/launchers.hpp"

namespace anybit::ext::gpu {

/// The kernels have the same struct.
struct Format {
  std::int64_t rows, columns;
  std::int64_t row_bytes;
  std::int64_t group_stride;
  std::int32_t group_shift;
  /// The values of `Family`, `ScaleStorage` and `OffsetStorage`.
  std::int32_t family, scale_storage, offset_storage;
  std::int32_t low_bits, high_bits;
  float per_unit;

  int bits() const { return low_bits + high_bits; }
};

struct Matrix {
  Tensor codes;
  Tensor scales = kAbsent, nested_scales = kAbsent, nested_code = kAbsent, nested_offset = kAbsent,
         offsets = kAbsent;
  Format format{};
  std::array<float, 16> codebook{};

  /// Takes its tensors from a node's inputs, from number `first` on.
  Matrix& at(Node node, std::size_t first);
  /// Those of MATRIX.
  auto parameters() const {
    return std::tie(codes, scales, nested_scales, nested_code, nested_offset, offsets, format,
                    codebook);
  }
  /// Whether its rows are multiples of `run` weights, and its codes allow loads of 16 bytes.
  bool is_aligned(std::int64_t run) const {
    return format.columns % run == 0 && codes.offset % 16 == 0;
  }
};

Matrix dense_matrix(const Tensor& weights);
/// Of `dequantize_4bit`.
Matrix four_bit_matrix(Node node);
/// Of the ops that have a format. Its inputs' and attributes' names begin with `prefix`.
Matrix stored_matrix(Node node, const std::string& prefix = "");

/// The parameters of ENDING in kernels/products.cl.
struct Ending {
  Tensor out;
  Tensor bias = kAbsent, gate = kAbsent, residual = kAbsent;
  Function function = Function::unchanged;

  auto parameters() const { return std::tie(bias, gate, residual, out, function); }
};

}  // namespace anybit::ext::gpu
