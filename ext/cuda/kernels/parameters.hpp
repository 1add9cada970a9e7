// What the host and the kernels of this folder agree on.
//
// Weights are packed in the order of the tensor cores' first operand. A *line* is a row of the
// matrix, and so one output. A *tile* is 16 lines, and a *brick* is 64 inputs of a tile. Lane
// 4g + t of a warp decodes 16 neighbouring weights of two lines, so it needs one scale for each:
//
//            inputs 0-15   16-31      32-47      48-63
//   line g   lane 4g       lane 4g+1  lane 4g+2  lane 4g+3      for g from 0 to 7
//   line g+8 lane 4g       lane 4g+1  lane 4g+2  lane 4g+3
//
//   a tile    [upper scales] brick brick brick brick [upper scales] brick ...
//   a brick   [low plane of codes] [high plane] [scales] [offsets]
//
// Only a format with two-level scales has upper ones.
#pragma once

#include <array>
#include <cstdint>

namespace anybit::ext::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kTileLines = 16;
inline constexpr int kBrickInputs = 64;
inline constexpr int kLaneInputs = 16;
/// So many bricks share their upper scales: a pair of f16 for each g, and the same for offsets.
inline constexpr int kSpanBricks = 4;
inline constexpr int kUpperBytes = 64;
/// In shared memory, a brick's scales have this much room. The upper ones are at its end.
inline constexpr int kScaleRoom = 256;

/// Each decoder's name in its kernels, and its type.
// clang-format off
#define ANYBIT_DECODERS(X)                                          \
  X(affine2, Affine<2>) X(affine3, Affine<3>) X(affine4, Affine<4>) \
  X(affine5, Affine<5>) X(affine6, Affine<6>) X(affine8, Affine<8>) \
  X(lookup, Lookup) X(fp8, Fp8) X(floats, Floats)
// clang-format on

constexpr int code_bytes(int bits) { return kTileLines * kBrickInputs * bits / 8; }
/// Of a brick in shared memory.
constexpr int brick_room(int bits) { return code_bytes(bits) + (bits == 16 ? 0 : kScaleRoom); }

/// How a brick's scales lie. Each group of each g has a pair, for line g and line g + 8.
struct Scales {
  /// Lane 4g + t is in group t >> shift.
  std::int32_t shift;
  /// Of the scales and the offsets together.
  std::int32_t bytes;
  /// Where the offsets begin; negative without any. At 0, they are the scales' high nibbles.
  std::int32_t offsets_at;
  /// If not 0, a pair is two bytes, which multiply the upper scales. Otherwise it is two f16.
  std::int32_t upper_bytes;

  bool operator==(const Scales& other) const = default;
};

struct PackedMatrix {
  std::uint8_t* bricks;
  /// For each line, what its sums are multiplied by. That lets its weights fill the range of f16.
  float* units;
  /// Of one expert, and of one tile.
  std::int32_t tiles, bricks_in_tile;
  std::int32_t bits;
  Scales scales;
  /// The low bytes of a codebook's 16 values in f16, and then their high bytes.
  std::array<std::uint32_t, 8> table;

  constexpr std::int64_t brick_at(int brick) const {
    return std::int64_t{brick} * (code_bytes(bits) + scales.bytes) +
           std::int64_t{brick / kSpanBricks + 1} * scales.upper_bytes;
  }
  constexpr std::int64_t upper_at(int brick) const {
    return brick_at(brick - brick % kSpanBricks) - scales.upper_bytes;
  }
  constexpr std::int64_t tile_bytes() const {
    return brick_at(bricks_in_tile) - scales.upper_bytes;
  }
};

/// The lines that one launch packs: line g or line g + 8 of some tiles.
struct HalfTiles {
  std::int32_t half;
  std::int32_t first_tile, tiles;
  /// Tile i of an expert gets its lines from first_line + i · step on, of `width`.
  std::int32_t first_line, step, width;
  /// No decoded code is larger, and a code stands for itself times `unit`.
  float largest_code, unit;
};

/// Rows in f16, padded to whole bricks, and for each the power of two that undoes its scaling.
struct HalfRows {
  std::uint16_t* values;
  float* units;
  std::int32_t stride;
};

/// The slots of one expert. They are at `first` in `Routes::slots`.
struct Group {
  /// Negative for the slots whose experts are not in the stack.
  std::int32_t expert;
  std::int32_t first, count;
};

inline constexpr int kMostExperts = 1023;

/// The slots of `routed_matmul`, grouped by expert. Without `slots`, a product has one group, whose
/// slots are the rows.
struct Routes {
  const std::int32_t* experts;
  std::int32_t* slots;
  Group* groups;
  std::int32_t slot_count, group_count;
  /// The experts that are in the stack, and how many slots share a row of x.
  std::int32_t first, count, sharing;
};

/// One layer's tiles, and what follows their product: out = function(sum + bias) · gate + residual.
struct Output {
  float* out;
  const float *gate, *residual;
  std::uint8_t* bias;
  std::int32_t bias_dtype, function;
  std::int32_t first_tile, width;
};

struct Product {
  PackedMatrix weights;
  HalfRows x;
  Routes routes;
  std::array<Output, 3> outputs;
  /// Whether line g + 8 of each tile is the gate of line g. Its bias is the second output's.
  std::int32_t paired;
  /// The depth is summed in 1, 2, 4 or 8 slices.
  std::int32_t slices;
  /// So many blocks share the rows of a group.
  std::int32_t ways;
};

inline constexpr int kProductWarps = 8;
inline constexpr int kRowThreads = 512;

/// What a block of a product takes. No tiling changes a bit of the result.
struct Tiling {
  /// Whether each slice has a warp of its own, which suits few rows.
  bool splits_depth;
  /// A warp takes so many tiles, and so many times eight rows.
  int tiles, eights;

  constexpr int rows() const { return 8 * eights * (splits_depth ? 1 : 2); }
  constexpr int block_tiles(int slices) const {
    return tiles * kProductWarps / (splits_depth ? slices : 2);
  }
  /// The bricks of a tile that are in shared memory or on their way there.
  constexpr int stages(int bits) const {
    return bits <= 6 ? 4 : bits == 16 && splits_depth ? 2 : 3;
  }
  constexpr int stage_bytes(int bits) const {
    return splits_depth ? tiles * kProductWarps * brick_room(bits)
                        : kProductWarps * brick_room(bits) + rows() * kBrickInputs * 2;
  }
  /// In the end it holds every warp's sums.
  constexpr int shared_bytes(int bits) const {
    const int sums = kProductWarps * tiles * eights * kWarp * 16;
    return sums > stages(bits) * stage_bytes(bits) ? sums : stages(bits) * stage_bytes(bits);
  }
};

/// Each one's name, and its members.
// clang-format off
#define ANYBIT_TILINGS(X, ...)        \
  X(rows8, true, 1, 1, __VA_ARGS__)   \
  X(rows16, true, 2, 2, __VA_ARGS__)  \
  X(rows32, true, 2, 4, __VA_ARGS__)  \
  X(rows64, false, 2, 4, __VA_ARGS__) \
  X(rows128, false, 2, 8, __VA_ARGS__)
// clang-format on

/// A block of attention takes so many queries that share their keys, and so many columns of values.
inline constexpr int kBlockQueries = 64;
inline constexpr int kBlockColumns = 128;
inline constexpr int kPagePositions = 32;
/// In shared memory, lines of keys and of values are padded, which spreads them over the banks.
inline constexpr int kKeyStride = kPagePositions + 8;
inline constexpr int kValueStride = kBlockColumns + 8;

constexpr int page_room(int head_size) {
  return 2 * (head_size * kKeyStride + kPagePositions * kValueStride);
}
/// The queries, and two pages.
constexpr int attention_shared_bytes(int head_size) {
  return 2 * kBlockQueries * head_size + 2 * page_room(head_size);
}

/// The largest states that the recurrent kernels hold in registers.
inline constexpr int kHeldKeys = 128;
inline constexpr int kHeldTaps = 4;

}  // namespace anybit::ext::cuda
