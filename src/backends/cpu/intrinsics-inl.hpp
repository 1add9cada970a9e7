// The instructions that matter and that Highway 1.0.3 lacks. Intrinsics appear nowhere else.
#if defined(ANYBIT_CPU_INTRINSICS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_INTRINSICS_INL
#undef ANYBIT_CPU_INTRINSICS_INL
#else
#define ANYBIT_CPU_INTRINSICS_INL
#endif

#include "backends/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// sum[i] + a[2i] · b[2i] + a[2i + 1] · b[2i + 1]
HWY_INLINE Ints multiply_add_pairs(Shorts a, Shorts b, Ints sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  return Ints{_mm512_dpwssd_epi32(sum.raw, a.raw, b.raw)};
#else
  Ints other = hn::Zero(di32);
  const Ints products = hn::ReorderWidenMulAccumulate(di32, a, b, hn::Zero(di32), other);
  sum = hn::Add(sum, hn::RearrangeToOddPlusEven(products, other));
#if HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128
  // Integer sums may be regrouped, and compilers do so until they run out of registers.
  asm("" : "+v"(sum.raw));
#endif
  return sum;
#endif
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
