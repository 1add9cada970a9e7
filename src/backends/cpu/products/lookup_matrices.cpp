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

/// With the codebook scaled to ±limit, for F to round it. That is by a power of two, so that a
/// codebook of small whole numbers loses nothing. Bytes have no range to spare for any other.
template <Format F>
std::unique_ptr<Matrix> integer_matrix(const ops::QuantizedMatmul& op, float limit, int added = 0) {
  Codebook entries = op.format.codebook;
  float largest = 0x1p-20F;
  for (const float entry : entries) largest = std::max(largest, std::fabs(entry));
  float factor = std::ldexp(1.0F, std::ilogb(limit / largest));
  const auto is_rounded = [&](float entry) { return std::rint(entry * factor) != entry * factor; };
  if (limit < 128 && std::ranges::any_of(entries, is_rounded)) factor = limit / largest;
  for (float& entry : entries) entry *= factor;
  if constexpr (kMultipliesBytes<typename F::Arithmetic>) {
    return make_matrix(op, F(entries, added), op.format.unit * factor, added);
  } else {
    return make_matrix(op, F(entries), op.format.unit * factor);
  }
}

}  // namespace

std::unique_ptr<Matrix> lookup_matrix(const ops::QuantizedMatmul& op,
                                      [[maybe_unused]] Extensions extensions) {
#if ANYBIT_BYTE_PRODUCTS
  if (op.precision == Precision::fastest && extensions.dot_products)
    return integer_matrix<ByteNibbles<ByteRoute>>(op, ByteRoute::kLimit, kByteOffset);
#endif
#if ANYBIT_SHORT_SUMS
  // Such as the 4-bit floats.
  const Codebook& entries = op.format.codebook;
  const auto is_small = [](float entry) {
    return entry == std::rint(entry) && std::fabs(entry) <= 16;
  };
  if (op.precision == Precision::fastest && std::ranges::all_of(entries, is_small) &&
      ShortSumRoute::holds(grouping_of(op, 16)))
    return make_matrix(op, ByteNibbles<ShortSumRoute>(entries, 16), op.format.unit, 16);
#endif
  if (op.precision != Precision::exact) {
#if ANYBIT_NEON
    if (extensions.dot_products)
      return integer_matrix<SplitNibbles>(op, IntegerRoute::kWeightLimit);
#endif
    return integer_matrix<FastNibbles>(op, IntegerRoute::kWeightLimit);
  }
#if ANYBIT_VNNI
  if (op.bf16_codebook && has_bf16_products())
    return make_matrix(op, Bf16Nibbles(op.format.codebook), op.format.unit);
#endif
  return make_matrix(op, ExactNibbles(op.format.codebook), op.format.unit);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
