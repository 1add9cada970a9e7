// What the kernels of cuda/tensor_cores.cuh and their launcher agree on. Both compile it.
#ifndef ANYBIT_GPU_TILES_HPP
#define ANYBIT_GPU_TILES_HPP

// The formats that have kernels: a name, the family, the bits, and the shortest group.
#define ANYBIT_TENSOR_CORE_FORMATS(ROW) \
  ROW(lookup_64, lookup, 4, 64)         \
  ROW(lookup_32, lookup, 4, 32)         \
  ROW(bytes_64, bytes, 8, 64)           \
  ROW(bytes_32, bytes, 8, 32)           \
  ROW(affine2_16, affine, 2, 16)        \
  ROW(affine3_16, affine, 3, 16)        \
  ROW(affine4_32, affine, 4, 32)        \
  ROW(affine5_32, affine, 5, 32)        \
  ROW(affine6_16, affine, 6, 16)        \
  ROW(affine8_32, affine, 8, 32)

namespace anybit::ext::gpu::tiles {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = 32 * kWarps;
/// The columns that share a scale of x, and those that a warp fetches at a time.
inline constexpr int kChunk = 64;
inline constexpr int kSpan = 256;

/// A warp multiplies `weight_tiles` of 16 *lines*, which are rows of the weights, by `x_tiles` of 8
/// rows. So many warps as `sharers` take the same lines, and other spans of them.
struct Shape {
  int weight_tiles, x_tiles, sharers;

  constexpr int lines() const { return 16 * weight_tiles; }
  constexpr int rows() const { return 8 * x_tiles; }
  constexpr int lines_of_group() const { return kWarps / sharers * lines(); }
};

inline constexpr Shape kFew{1, 1, kWarps};
inline constexpr Shape kSome{1, 4, kWarps};
inline constexpr Shape kMany{2, 4, 2};

/// A group's local memory, in bytes: a codebook's table, and then each warp's span of codes, of
/// scales and of offsets. In the end a warp's sums take its place. Lines are padded, so that the
/// eight which are read at once lie in different banks.
struct Room {
  int table, code_line, scale_line, sum_line, scales, offsets, warp;

  constexpr Room(Shape shape, int bits, int group, bool has_codebook, bool has_offsets)
      : table(has_codebook ? 256 * 32 * 4 : 0),
        code_line(kSpan * bits / 8 + 16),
        scale_line(4 * (kSpan / group + (group == 64 ? 0 : 4))),
        sum_line(4 * (shape.lines() + 4)),
        scales(shape.lines() * code_line),
        offsets(scales + shape.lines() * scale_line),
        warp(offsets + (has_offsets ? shape.lines() * scale_line : 0)) {
    if (warp < shape.rows() * sum_line) warp = shape.rows() * sum_line;
  }

  constexpr int bytes() const { return table + kWarps * warp; }
};

}  // namespace anybit::ext::gpu::tiles

#endif
