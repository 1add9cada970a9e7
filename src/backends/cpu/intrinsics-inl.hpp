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

/// Keeps a vector that is used several times in a register. Left alone, GCC loads it anew for each
/// use, and the loads become the limit.
template <class V>
HWY_INLINE void keep_in_register([[maybe_unused]] V& v) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128
  asm("" : "+v"(v.raw));
#endif
}

/// sum[i] + a[2i] · b[2i] + a[2i + 1] · b[2i + 1]
HWY_INLINE Ints multiply_add_pairs(Shorts a, Shorts b, Ints sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  // This target's CPUs have AVX512-VNNI, but Highway 1.0.3 does not enable its intrinsics.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#else
  Ints other = hn::Zero(di32);
  const Ints products = hn::ReorderWidenMulAccumulate(di32, a, b, hn::Zero(di32), other);
  sum = hn::Add(sum, hn::RearrangeToOddPlusEven(products, other));
  keep_in_register(sum);  // Or the compiler regroups the sums until it runs out of registers.
  return sum;
#endif
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
