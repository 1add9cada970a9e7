// The PTX instructions that tensor_cores.cuh is written in. It needs compute capability 8.0.
#if __CUDA_ARCH__ >= 800

// sums[16, 8] += a[16, 16] · b[16, 8], in f16 with f32 sums, by a whole warp. Its thread 4g + t has
//
//   a[0], a[2]        row g of a, and a[1], a[3] row g + 8: a quad of the depth, in two pairs
//   b0, b1            the same quad of column g of b
//   sums[0], sums[1]  columns 2t and 2t + 1 of row g, and sums[2], sums[3] of row g + 8
DEVICE void multiply_add(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Of two pairs of f16.
DEVICE u32 subtract_pairs(u32 a, u32 b) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Starts a copy of 8 or 16 bytes to local memory, which passes through no register.
template <int kSize>
DEVICE void start_copy(u8* to, const u8* from) {
  const auto place = static_cast<u32>(__cvta_generic_to_shared(to));
  if constexpr (kSize == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(place), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(place), "l"(from) : "memory");
  }
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// From compute capability 9.0 on, a kernel that is launched with `starts_early` may start once the
// one before it has said so. It must wait for that one before it touches any of its memory.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE u8* local_memory() {
  extern __shared__ uint4 granted[];
  return reinterpret_cast<u8*>(granted);
}

#endif
