// Nothing but work for the tensor cores, and nothing but reading.
#if __CUDA_ARCH__ >= 800
#include "cuda/kernels/parameters.hpp"
// clang-format off
#include "cuda/kernels/instructions.cuh"
// clang-format on

// Each warp does 8 · `rounds` of `mma`. Its operands are not zeros, which would take less power.
KERNEL(multiply_only, (TENSOR(out), i64 rounds)) {
  OPEN(out);
  const u32 halves = 0x3C00BC00 + threadIdx.x * 0x00370053 % 0x03FF03FF;
  float sums[8][4] = {};
  for (int round = 0; round < rounds; ++round) {
    UNROLLED
    for (int i = 0; i < 8; ++i) mma(sums[i], {halves, halves, halves, halves}, halves, halves + i);
  }
  float total = 0;
  UNROLLED
  for (int i = 0; i < 32; ++i) total += sums[i / 4][i % 4];
  AS(float, out)[global_id()] = total;
}
#endif

// Each thread reads 128 bytes.
KERNEL(read_only, (TENSOR(x))) {
  OPEN(x);
  u32 all = 0;
  UNROLLED
  for (int i = 0; i < 8; ++i) {
    const uint4 four = AS(uint4, x)[(group_id() * 8 + i) * GROUP + local_id()];
    all += four.x ^ four.y ^ four.z ^ four.w;
  }
  if (all == 0x600DF00D) AS(u32, x)[0] = 0;  // Or else the loads would be left out.
}
