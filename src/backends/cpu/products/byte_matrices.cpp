// The matrices of the families `bytes` and `fp8`.

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/byte_matrices.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/byte_routes-inl.hpp"
#include "backends/cpu/products/matrix-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

std::unique_ptr<Matrix> byte_matrix(const ops::QuantizedMatmul& op,
                                    [[maybe_unused]] Extensions extensions) {
  if (op.format.family == Family::fp8)
    return make_matrix(op, Fp8Format(), op.format.unit * Fp8Format::kUnit);
#if ANYBIT_BYTE_PRODUCTS
  if (op.precision == Precision::fastest && extensions.dot_products)
    return make_matrix(op, ByteCodes<ByteRoute, kByteOffset != 0>(), op.format.unit, kByteOffset);
#endif
  if (op.precision != Precision::exact)
    return make_matrix(op, Int8Format<IntegerRoute>(), op.format.unit);
  return make_matrix(op, Int8Format<FloatRoute>(), op.format.unit);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
