// The instructions that matter and that Highway 1.0.3 lacks. Intrinsics appear nowhere else.
#if defined(ANYBIT_CPU_INTRINSICS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_INTRINSICS_INL
#undef ANYBIT_CPU_INTRINSICS_INL
#else
#define ANYBIT_CPU_INTRINSICS_INL
#endif

#include <array>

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

// AVX-512 looks up 16 floats or 32 shorts in one instruction. With VNNI it also multiplies bytes
// without saturating, and some of those CPUs multiply bf16.
#undef ANYBIT_WIDE_LOOKUPS
#undef ANYBIT_NARROW_PRODUCTS
#define ANYBIT_WIDE_LOOKUPS (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
#define ANYBIT_NARROW_PRODUCTS (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL)

#if ANYBIT_WIDE_LOOKUPS
/// table[bits `kShift` to `kShift` + 3 of each 32-bit lane]
template <int kShift>
HWY_INLINE Floats look_up_nibble(const std::array<float, 16>& table, Floats words) {
  const Ints codes = kShift == 0 ? bits_of(words) : hn::ShiftRight<kShift>(bits_of(words));
  return {_mm512_permutexvar_ps(codes.raw, hn::LoadU(df, table.data()).raw)};
}

/// The same for 16-bit lanes. A fifth bit counts too, so the table has its entries twice.
template <int kShift>
HWY_INLINE Shorts look_up_nibble(const std::array<std::int16_t, 32>& table, Floats words) {
  const Ints codes = kShift == 0 ? bits_of(words) : hn::ShiftRight<kShift>(bits_of(words));
  return {_mm512_permutexvar_epi16(codes.raw, hn::LoadU(di16, table.data()).raw)};
}
#endif

#if ANYBIT_NARROW_PRODUCTS
/// sum[i] + the products of four unsigned bytes of a with four signed bytes of b.
HWY_INLINE Ints multiply_add_quads(Ints a, Ints b, Ints sum) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}

inline bool has_bf16_products() { return __builtin_cpu_supports("avx512bf16") != 0; }

/// As `multiply_add_pairs`, for bf16. Subnormal numbers count as zero.
HWY_INLINE Floats multiply_add_bf16_pairs(Shorts a, Shorts b, Floats sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}
#endif

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
