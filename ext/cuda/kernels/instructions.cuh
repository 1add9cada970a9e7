// The instructions of compute capability 8.0 that C++ has no words for.

using namespace anybit::ext::cuda;

#define OWN_KERNEL(name, threads, blocks, ...) \
  extern "C" __global__ __launch_bounds__(threads, blocks) void name(__VA_ARGS__)

extern __shared__ __align__(16) u8 shared_memory[];

// Lane 4g + t of a warp.
DEVICE int lane_id() { return threadIdx.x % kWarp; }
DEVICE int lane_g() { return lane_id() / 4; }
DEVICE int lane_t() { return lane_id() % 4; }
DEVICE int warp_id() { return threadIdx.x / kWarp; }

template <class T>
DEVICE T from_lane_xor(T value, int bit) {
  return __shfl_xor_sync(~0U, value, bit);
}

// Over the lanes whose ids differ only in the bits from `lowest` to `highest`.
template <class T>
DEVICE T sum_of_lanes(T value, int lowest = 1, int highest = kWarp / 2) {
  UNROLLED
  for (int bit = lowest; bit <= highest; bit *= 2) value += from_lane_xor(value, bit);
  return value;
}

DEVICE float max_of_lanes(float value, int highest = kWarp / 2) {
  UNROLLED
  for (int bit = 1; bit <= highest; bit *= 2) value = fmaxf(value, from_lane_xor(value, bit));
  return value;
}

// Registers hold two f16, the earlier in the low half.
DEVICE half2 as_halves(u32 bits) { return __builtin_bit_cast(__half2_raw, bits); }
DEVICE u32 as_bits(half2 halves) { return __builtin_bit_cast(u32, __half2_raw(halves)); }
DEVICE u32 round_to_halves(float low, float high) { return as_bits(__floats2half2_rn(low, high)); }

// sums[16, 8] += a[16, 16] · b[16, 8] on a tensor core. Lane 4g + t has
//
//   a[0], a[1]         rows g and g + 8, at columns 2t and 2t + 1; a[2] and a[3] are 8 columns on
//   b0                 column g, at rows 2t and 2t + 1; b1 is 8 rows on
//   sums[0], sums[1]   row g, at columns 2t and 2t + 1; sums[2] and sums[3] are row g + 8
DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE u32 shared_address(const void* place) { return (u32)__cvta_generic_to_shared(place); }

// A square of 16 x 16 in shared memory as two operands b of `mma`: x and y are its first eight
// columns, and z and w the others.
DEVICE uint4 load_square(const u16* corner, int stride) {
  const u16* line = corner + lane_id() % 16 * stride + lane_id() / 16 * 8;
  uint4 b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
               : "r"(shared_address(line))
               : "memory");
  return b;
}

// Begins to copy 16 bytes from global to shared memory. Other threads may read them once this one
// has waited for the copy's batch, and has then met them at a barrier.
DEVICE void start_copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
               : "memory");
}
DEVICE void end_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kLatestBatchesLeft>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatestBatchesLeft) : "memory");
}

// (bits & mask) | others. With two constants, the compiler would make two instructions of it.
DEVICE u32 mask_and_join(u32 bits, u32 mask, u32 others) {
  u32 joined;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(joined) : "r"(bits), "r"(mask), "r"(others));
  return joined;
}

// Each of the four low nibbles of `numbers`, which must be below 8, picks a byte of high:low.
DEVICE u32 select_bytes(u32 low, u32 high, u32 numbers) {
  u32 selected;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(selected) : "r"(low), "r"(high), "r"(numbers));
  return selected;
}
