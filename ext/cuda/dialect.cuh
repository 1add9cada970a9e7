// The words that ext/gpu/kernels are written in, for CUDA. nvcc gets --fmad=false, so that it fuses
// only what the text says.
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

using i8 = std::int8_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using i32 = std::int32_t;
using u32 = std::uint32_t;
using i64 = std::int64_t;
using u64 = std::uint64_t;
using f32 = float;
using f64 = double;

// Without the 2, nvcc spills registers so that more groups fit a multiprocessor than are of any
// use.
#define KERNEL(name, parameters) \
  extern "C" __global__ __launch_bounds__(GROUP, 2) void name parameters
#define DEVICE __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED(type, name, count) __shared__ type name[count]
#define ATOMIC_SPACE anybit::cuda_atomics

// A larger block is several groups, which meet at the same barriers.
#define local_id() (int)(threadIdx.x % GROUP)
DEVICE i64 group_id() { return blockIdx.x; }
DEVICE void group_barrier() { __syncthreads(); }

// It is never launched. The host asks it which compute capability the code was built for.
extern "C" __global__ void version_of_code() {}

// Dependent launch, from compute capability 9.0 on: a kernel starts once all blocks of the one
// before have allowed that. Until it has waited for that one to end, it may only read constants.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
#define BEFORE_OPENING (let_next_kernel_start(), wait_for_inputs())

// The value of the thread whose id differs in `bit`.
DEVICE float swap_in_team(float* /*room*/, float value, int bit) {
  return __shfl_xor_sync(~0U, value, bit);
}

DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 bits_from_float(float value) { return __float_as_uint(value); }
DEVICE float half_to_float(u16 bits) { return __half2float(__ushort_as_half(bits)); }
DEVICE u16 float_to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }
