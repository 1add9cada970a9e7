// The matrices of the family `lookup`: 4-bit codes and a codebook.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/lookup_matrices.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/matrix-inl.hpp"
#include "backends/cpu/products/nibble_formats-inl.hpp"
#include "backends/cpu/products/streamed_nibbles-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// What the codebook is multiplied by before it is rounded. That is a power of two, so that small
/// whole numbers lose nothing. Only bytes have no range to spare for other codebooks.
float factor_for(const Codebook& entries, Precision precision) {
  float largest = 0x1p-20F;
  for (const float entry : entries) largest = std::max(largest, std::fabs(entry));
  const auto power_within = [&](float limit) {
    return std::ldexp(1.0F, std::ilogb(limit / largest));
  };
  if (precision == Precision::fast) return power_within(IntegerRoute::kWeightLimit);
  const float power = power_within(Rounding::kByteLimit);
  for (const float factor : {std::min(power, 1.0F), power}) {
    const auto is_whole = [&](float entry) { return std::rint(entry * factor) == entry * factor; };
    if (std::ranges::all_of(entries, is_whole)) return factor;
  }
  return Rounding::kByteLimit / largest;
}

std::unique_ptr<Matrix> integer_matrix(const ops::QuantizedMatmul& op,
                                       [[maybe_unused]] Extensions extensions) {
  Codebook entries = op.format.codebook;
  const float factor = factor_for(entries, op.precision);
  for (float& entry : entries) entry *= factor;
  const float unit = op.format.unit * factor;
#if ANYBIT_BYTE_PRODUCTS
  if (op.precision == Precision::fastest && extensions.dot_products)
    return make_matrix(op, ByteNibbles<ByteRoute>(entries, kByteOffset), unit, kByteOffset);
#endif
#if ANYBIT_SHORT_SUMS
  // Such as the 4-bit floats.
  const auto is_small = [](float entry) { return std::fabs(entry) <= 16; };
  if (op.precision == Precision::fastest && std::ranges::all_of(entries, is_small) &&
      ShortSumRoute::holds(grouping_of(op, 16)))
    return make_matrix(op, ByteNibbles<ShortSumRoute>(entries, 16), unit, 16);
#endif
#if ANYBIT_NEON
  if (extensions.dot_products) return make_matrix(op, SplitNibbles(entries), unit);
#endif
#if ANYBIT_WIDE_LOOKUPS
  if (StreamedNibbles::applies(op))
    return std::make_unique<StreamedNibbles>(op, FastNibbles(entries), unit);
#endif
  return make_matrix(op, FastNibbles(entries), unit);
}

}  // namespace

std::unique_ptr<Matrix> lookup_matrix(const ops::QuantizedMatmul& op, Extensions extensions) {
  if (op.precision != Precision::exact) return integer_matrix(op, extensions);
#if ANYBIT_VNNI
  if (op.bf16_codebook && has_bf16_products())
    return make_matrix(op, Bf16Nibbles(op.format.codebook), op.format.unit);
#endif
  return make_matrix(op, ExactNibbles(op.format.codebook), op.format.unit);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
