// The instructions that matter and that Highway 1.0.3 lacks. Intrinsics appear nowhere else.
#if defined(ANYBIT_CPU_SIMD_INTRINSICS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_SIMD_INTRINSICS_INL
#undef ANYBIT_CPU_SIMD_INTRINSICS_INL
#else
#define ANYBIT_CPU_SIMD_INTRINSICS_INL
#endif

#include <array>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "backends/cpu/simd/vectors-inl.hpp"

// AVX-512 looks up 16 floats or 32 shorts in one instruction. Its later CPUs all have VNNI, and
// some of those multiply bf16. Whether others multiply bytes is known only at run time: see
// `Extensions`.
#undef ANYBIT_WIDE_LOOKUPS
#undef ANYBIT_VNNI
#undef ANYBIT_NEON
#undef ANYBIT_SHORT_SUMS
#undef ANYBIT_BYTE_PRODUCTS
#define ANYBIT_WIDE_LOOKUPS (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
#define ANYBIT_VNNI (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL)
#define ANYBIT_NEON (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128)
#define ANYBIT_SHORT_SUMS (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !ANYBIT_VNNI)
#define ANYBIT_BYTE_PRODUCTS (ANYBIT_VNNI || ANYBIT_SHORT_SUMS || ANYBIT_NEON)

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

/// A prefetch that stays where it is written. GCC gathers its built-in ones into bursts, and
/// drops the calls to a function that does nothing else.
HWY_INLINE void prefetch_here(const void* address) {
#if HWY_ARCH_X86 && !HWY_COMPILER_CLANG
  asm volatile("prefetcht0 %a0" : : "p"(address));
#else
  hwy::Prefetch(static_cast<const char*>(address));
#endif
}

/// The same for an address that may lie outside any array.
HWY_INLINE void prefetch_after(const void* address, std::uintptr_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  prefetch_here(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(address) + bytes));
}

/// sum + a · b, in the register of `sum`. GCC would rather overwrite a factor, and with all 16
/// registers in use it then has to spill one.
HWY_INLINE Floats accumulate(Floats a, Floats b, Floats sum) {
#if HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
  return sum;
#else
  return hn::MulAdd(a, b, sum);
#endif
}

/// sum[i] + a[2i] · b[2i] + a[2i + 1] · b[2i + 1]
HWY_INLINE Ints multiply_add_pairs(Shorts a, Shorts b, Ints sum) {
#if ANYBIT_VNNI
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

/// Running sums of `multiply_add_pairs`. Arm multiplies half a vector at a time and has no
/// instruction that also adds neighbours, so there the pairs stay apart until the end.
struct PairSums {
  static constexpr int kRegisters = ANYBIT_NEON ? 2 : 1;
  Ints first;
#if ANYBIT_NEON
  Ints second;
  // An implicit constructor would not be compiled for this instruction set.
  HWY_INLINE PairSums() : first(hn::Zero(di32)), second(hn::Zero(di32)) {}
  HWY_INLINE explicit PairSums(std::int32_t start)
      : first(hn::OddEven(hn::Zero(di32), splat_int(start))), second(first) {}
  HWY_INLINE void add(Shorts a, Shorts b) {
    first = hn::ReorderWidenMulAccumulate(di32, a, b, first, second);
  }
  HWY_INLINE Ints total() const { return hn::RearrangeToOddPlusEven(first, second); }
#else
  HWY_INLINE PairSums() : first(hn::Zero(di32)) {}
  HWY_INLINE explicit PairSums(std::int32_t start) : first(splat_int(start)) {}
  HWY_INLINE void add(Shorts a, Shorts b) { first = multiply_add_pairs(a, b, first); }
  HWY_INLINE Ints total() const { return first; }
#endif
};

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

#if ANYBIT_VNNI
/// table[the low 6 bits of each byte]
HWY_INLINE Bytes look_up_among_64(Bytes table, Bytes indices) {
  return {_mm512_permutexvar_epi8(indices.raw, table.raw)};
}

/// Each of the `chosen` bytes becomes the entry that its low 7 bits name in a table of two vectors.
HWY_INLINE Bytes replace_among_128(Bytes first, Bytes second, Bytes indices,
                                   hn::Mask<hn::ScalableTag<std::uint8_t>> chosen) {
  // With the intrinsic, GCC copies and spills the indices.
  asm("vpermi2b %2, %1, %0%{%3%}"
      : "+v"(indices.raw)
      : "v"(first.raw), "v"(second.raw), "Yk"(chosen.raw));
  return indices;
}
#endif

#if ANYBIT_SHORT_SUMS
/// a[2i] · b[2i] + a[2i + 1] · b[2i + 1], for bytes of a below 128 and signed ones of b.
HWY_INLINE Shorts multiply_byte_pairs(Ints a, Ints b) {
#if ANYBIT_WIDE_LOOKUPS
  return {_mm512_maddubs_epi16(a.raw, b.raw)};
#else
  return {_mm256_maddubs_epi16(a.raw, b.raw)};
#endif
}
#endif

#if ANYBIT_VNNI || ANYBIT_SHORT_SUMS
/// What `multiply_add_quads` wants added to the signed bytes of its first operand.
inline constexpr int kByteOffset = 128;

/// sum[i] + the products of four unsigned bytes of a with four signed bytes of b.
HWY_INLINE Ints multiply_add_quads(Ints a, Ints b, Ints sum) {
#if ANYBIT_WIDE_LOOKUPS
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#endif
  return sum;
}
#endif

#if ANYBIT_VNNI
inline bool has_bf16_products() { return __builtin_cpu_supports("avx512bf16") != 0; }

/// As `multiply_add_pairs`, for bf16. Subnormal numbers count as zero.
HWY_INLINE Floats multiply_add_bf16_pairs(Shorts a, Shorts b, Floats sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}
#elif ANYBIT_NEON
#if !defined(__ARM_FEATURE_MATMUL_INT8)
// Each register's number, under its name.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lv\\n, \\n\n"
    ".endr");
#endif

inline constexpr int kByteOffset = 0;

/// sum[i] + the products of four signed bytes of a with four of b.
HWY_INLINE Ints multiply_add_quads(Ints a, Ints b, Ints sum) {
#if defined(__ARM_FEATURE_DOTPROD)
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
#else
  // The same by its encoding, since the assembler refuses what the baseline lacks.
  asm(".inst 0x4e809400 | .L%0 | (.L%1 << 5) | (.L%2 << 16)"
      : "+w"(sum.raw)
      : "w"(a.raw), "w"(b.raw));
#endif
  return sum;
}

/// The extension i8mm.
inline bool has_matrix_products() {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  return true;
#elif defined(HWCAP2_I8MM)
  static const bool has = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
  return has;
#else
  return false;
#endif
}

/// sum[2i + j] + the products of the eight signed bytes in half i of a with those in half j of b.
HWY_INLINE Ints multiply_add_matrices(Ints a, Ints b, Ints sum) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
#else
  asm(".inst 0x4e80a400 | .L%0 | (.L%1 << 5) | (.L%2 << 16)"
      : "+w"(sum.raw)
      : "w"(a.raw), "w"(b.raw));
#endif
  return sum;
}
#endif

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
