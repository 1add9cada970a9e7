// The matrices of the family `lookup`: 4-bit codes and a codebook.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/lookup_matrices.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/matrix-inl.hpp"
#include "backends/cpu/products/nibble_formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// With the largest power of two that keeps the codebook within the route's limit. A codebook of
/// small whole numbers thus loses nothing.
template <Format F>
std::unique_ptr<Matrix> integer_matrix(const ops::QuantizedMatmul& op) {
  float largest = 0x1p-20F;
  for (const float entry : op.format.codebook) largest = std::max(largest, std::fabs(entry));
  const float factor = std::ldexp(1.0F, std::ilogb(IntegerRoute::kWeightLimit / largest));
  Codebook scaled = op.format.codebook;
  for (float& entry : scaled) entry *= factor;
  return make_matrix(op, F(scaled), op.format.unit * factor);
}

}  // namespace

std::unique_ptr<Matrix> lookup_matrix(const ops::QuantizedMatmul& op) {
  if (op.precision == Precision::fast) {
#if ANYBIT_NEON
    if (has_byte_products()) return integer_matrix<SplitNibbles>(op);
#endif
    return integer_matrix<FastNibbles>(op);
  }
#if ANYBIT_VNNI
  if (op.bf16_codebook && has_bf16_products())
    return make_matrix(op, Bf16Nibbles(op.format.codebook), op.format.unit);
#endif
  return make_matrix(op, ExactNibbles(op.format.codebook), op.format.unit);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
