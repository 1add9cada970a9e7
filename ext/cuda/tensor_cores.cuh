// x · Wᵀ on tensor cores, for `fast` and `fastest`. The weights stay as they are stored.
//
// A code is exact in f16. So a group of codes is multiplied by x in f16, and the group's scale is
// applied to the sum in f32. x is scaled to the range of f16, chunk by chunk. `fastest` rounds it
// to one f16, and `fast` also multiplies by what that rounding left, as a second one.
//
// A single row takes the same instructions as many, with seven eighths of each tile empty. A line's
// spans are dealt out to eight *chains* in turn. Each chain is summed in order, then the even
// chains and the odd ones, and then those two. So an output has the same bits in every tile shape.
#if __CUDA_ARCH__ >= 800

namespace tiles = anybit::ext::gpu::tiles;
using tiles::kChunk, tiles::kSpan, tiles::kWarps;

// One chunk of eight rows of x, in the order of `multiply_add`: [rounded, or what that left]
// [first or second 32 columns][thread]. After all chunks come their scales, eight for each.
using SpreadChunk = uint4[2][2][TEAM];

DEVICE u32 pair_of(float first, float second) {
  return float_to_half(first) | static_cast<u32>(float_to_half(second)) << 16;
}

// `parts` groups share a row, and a thread takes a quad.
KERNEL spread_halves(NORMED, TENSOR(spread), i64 parts) {
  let_next_kernel_start();
  const u32 index = blockIdx.x / static_cast<u32>(parts);
  OPEN_NORMED(row, index);
  OPEN(spread);
  const i64 chunks = width / kChunk;
  const i64 all_chunks = ceil_div(gridDim.x / static_cast<u32>(parts), 8) * chunks;
  for (i64 stripe = blockIdx.x % static_cast<u32>(parts); stripe * STRIPE < width;
       stripe += parts) {
    const i64 column = stripe * STRIPE + 4 * local_id();
    float quad[4];
    float largest = 0x1p-110f;
    UNROLLED for (int j = 0; j < 4; ++j) quad[j] = normed_at(&row, least(column + j, width - 1));
    UNROLLED for (int j = 0; j < 4; ++j) largest = max_or_nan(largest, fabs(quad[j]));
    for (int bit = 8; bit > 0; bit /= 2)
      largest = max_or_nan(largest, swap_in_team(room, largest, bit));
    if (column >= width) continue;

    // A power of two that brings the largest to between 2¹⁴ and 2¹⁵.
    const u32 exponent = (bits_from_float(largest) >> 23 & 255) - 14;
    float rest[4];
    UNROLLED for (int j = 0; j < 4; ++j) {
      quad[j] *= float_from_bits((254 - exponent) << 23);
      rest[j] = quad[j] - half_to_float(float_to_half(quad[j]));
    }
    const i64 chunk = index / 8 * chunks + column / kChunk;
    const int sixteenth = local_id() % 16 / 4;
    const int thread = index % 8 * 4 + local_id() % 4;
    const auto place = [&](int term) -> uint2& {
      uint4& both = AS(SpreadChunk, spread)[chunk][term][sixteenth / 2][thread];
      return reinterpret_cast<uint2*>(&both)[sixteenth % 2];
    };
    place(0) = {pair_of(quad[0], quad[1]), pair_of(quad[2], quad[3])};
    place(1) = {pair_of(rest[0], rest[1]), pair_of(rest[2], rest[3])};
    float* scales = reinterpret_cast<float*>(AS(SpreadChunk, spread) + all_chunks);
    if (local_id() % 16 == 0)
      scales[chunk * 8 + index % 8] = isfinite(largest) ? float_from_bits(exponent << 23) : NAN;
  }
}

enum class Family { lookup = kLookup, bytes = kBytes, affine = kAffine };

// The work of one warp.
template <Family kFamily, int kBits, int kGroup, tiles::Shape kShape>
class TileProduct {
 public:
  DEVICE TileProduct(const Matrix& matrix, Tensor spread, i64 rows, bool two_terms)
      : matrix_(matrix), rows_(rows), two_terms_(two_terms) {
    const u32 across = static_cast<u32>(ceil_div(rows, kShape.rows()));
    top_ = i64{blockIdx.x % across} * kShape.rows();
    left_ = i64{blockIdx.x / across} * kShape.lines_of_group();
    x_ = AS(SpreadChunk, spread);
    x_scales_ = reinterpret_cast<const float2*>(x_ + ceil_div(rows, 8) * chunks_);
  }

  DEVICE void run(const Codebook& book, const Ending& end) {
    let_next_kernel_start();
    if constexpr (kFamily == Family::lookup) fill_table(book);
    bool waited = false;
    Sums total = {};
    for (int chain = warp_ % kShape.sharers; chain < kWarps; chain += kShape.sharers) {
      Sums sums = {};
      for (int first = chain * kSpanChunks; first < chunks_; first += kWarps * kSpanChunks) {
        const int count = min(kSpanChunks, chunks_ - first);
        fetch_codes(first, count);
        fetch_scales(first, count);
        if (!waited) await_previous_kernel();
        waited = true;
        await_copies();
        __syncwarp();
        if (kShape.x_tiles == 1 && count == kSpanChunks) {
          UNROLLED for (int i = 0; i < kSpanChunks; ++i) multiply_chunk(first, i, sums);
        } else {
          _Pragma("unroll 1") for (int i = 0; i < count; ++i) multiply_chunk(first, i, sums);
        }
        __syncwarp();
      }
      for_each_sum([&](int w, int x, int j) { total[w][x][j] += sums[w][x][j]; });
    }
    if (!waited) await_previous_kernel();
    finish_tile(total, end);
  }

 private:
  static constexpr tiles::Room kRoom{kShape, kBits, kGroup, kFamily == Family::lookup,
                                     kFamily == Family::affine};
  static_assert(kRoom.bytes() <= 99 << 10, "what every GPU with these instructions grants");
  static constexpr int kSpanChunks = kSpan / kChunk;
  static constexpr int kChunkBytes = kChunk * kBits / 8;
  static constexpr int kChunkGroups = kChunk / kGroup;
  using Sums = float[kShape.weight_tiles][kShape.x_tiles][4];

  template <class Visit>
  DEVICE static void for_each_sum(const Visit& visit) {
    UNROLLED for (int i = 0; i < kShape.weight_tiles * kShape.x_tiles * 4; ++i)
        visit(i / 4 / kShape.x_tiles, i / 4 % kShape.x_tiles, i % 4);
  }

  DEVICE static u8* room_of(int warp) { return local_memory() + kRoom.table + warp * kRoom.warp; }

  // The row of the weights that is this warp's line. Past their end, it is their last once more.
  DEVICE i64 weights_row(int line) const {
    return least(left_ + warp_ / kShape.sharers * kShape.lines() + line, matrix_.format.rows - 1);
  }

  // For each byte, its two entries as f16. Each thread of a warp has a copy in a bank of its own.
  DEVICE void fill_table(const Codebook& book) const {
    const u32 pair = pair_of(entry_of(&book, local_id() >> 4), entry_of(&book, local_id() & 15));
    uint4* copies = reinterpret_cast<uint4*>(local_memory()) + 8 * local_id();
    UNROLLED for (int i = 0; i < 8; ++i) copies[(lane_ + i) % 8] = {pair, pair, pair, pair};
    __syncthreads();
  }

  DEVICE void fetch_codes(int first, int count) const {
    constexpr int kPiece = kChunkBytes % 16 == 0 ? 16 : 8;
    constexpr int kPieces = kSpanChunks * kChunkBytes / kPiece;
    const u8* span =
        matrix_.codes.data + weights_row(0) * matrix_.format.row_bytes + first * kChunkBytes;
    const u32 last_line = static_cast<u32>(weights_row(kShape.lines() - 1) - weights_row(0));
    UNROLLED for (u32 i = 0; i < kShape.lines() * kPieces; i += TEAM) {
      const u32 line = (i + threadIdx.x % TEAM) / kPieces;
      const u32 offset = (i + threadIdx.x % TEAM) % kPieces * kPiece;
      const u32 from = min(line, last_line) * static_cast<u32>(matrix_.format.row_bytes) + offset;
      if (offset < count * kChunkBytes)
        start_copy<kPiece>(room_of(warp_) + line * kRoom.code_line + offset, span + from);
    }
  }

  DEVICE float* scales_at(int part, int line) const {
    return reinterpret_cast<float*>(room_of(warp_) + part + line * kRoom.scale_line);
  }

  // A thread takes neighbouring groups of one line.
  template <Scaling (*kScaling)(const Matrix*, i64)>
  DEVICE void fetch_scales_of(const Matrix& matrix, int first, int count) const {
    constexpr int kThreadsOnLine = TEAM / kShape.lines();
    constexpr int kEach = kSpanChunks * kChunkGroups / kThreadsOnLine;
    const int line = lane_ / kThreadsOnLine;
    const int own = lane_ % kThreadsOnLine * kEach;
    Scaling found[kEach];
    UNROLLED for (int i = 0; i < kEach; ++i) {
      const int column = first * kChunk + min(own + i, count * kChunkGroups - 1) * kGroup;
      found[i] = kScaling(&matrix, group_of(&matrix, weights_row(line), column));
    }
    UNROLLED for (int i = 0; i < kEach; ++i) {
      scales_at(kRoom.scales, line)[own + i] = found[i].scale;
      if (has_offsets(matrix)) scales_at(kRoom.offsets, line)[own + i] = found[i].offset;
    }
  }

  // The usual storages get code without branches, whose loads overlap.
  DEVICE void fetch_scales(int first, int count) const {
    const auto fetch_if = [&](int scale_storage, int dtype, int offset_storage) {
      Matrix known = matrix_;
      const bool same =
          known.format.scale_storage == scale_storage && known.scales.dtype == dtype &&
          (has_offsets(known) ? known.format.offset_storage : kNoOffsets) == offset_storage;
      known.format.scale_storage = scale_storage;
      known.format.offset_storage = offset_storage;
      known.scales.dtype = dtype;
      if (same) fetch_scales_of<known_scaling>(known, first, count);
      return same;
    };
    if (kFamily != Family::affine && fetch_if(kPlainScales, kF32, kNoOffsets)) return;
    if (kGroup == 32 && fetch_if(kPlainScales, kF16, kNoOffsets)) return;
    if (kGroup == 16 && fetch_if(kTwoLevelScales, kI8, kNoOffsets)) return;
    if (kFamily == Family::affine && kGroup == 32 && kBits < 8 &&
        fetch_if(kTwoLevelScales, kI8, kTwoLevelOffsets))
      return;
    fetch_scales_of<scaling_of>(matrix_, first, count);
  }

  // Codes around a middle need none: `decode` subtracts it.
  DEVICE static bool has_offsets(const Matrix& matrix) {
    return kFamily == Family::affine && matrix.format.offset_storage > kMiddle;
  }

  // Quad `index` of a chunk, as two pairs of f16.
  DEVICE void decode(const u8* chunk, int index, u32& first, u32& second) const {
    if constexpr (kFamily == Family::lookup) {
      const u32* table = reinterpret_cast<const u32*>(local_memory()) + lane_;
      const u32 bytes = reinterpret_cast<const u16*>(chunk)[index];
      first = table[(bytes & 255) * TEAM];
      second = table[(bytes >> 8) * TEAM];
    } else {
      constexpr int kLow = kBits >= 8 ? 8 : kBits >= 4 ? 4 : 2;
      u32 quad = affine_quad(reinterpret_cast<const u32*>(chunk), kLow, kBits - kLow, index);
      if (kFamily == Family::bytes) quad ^= 0x80808080;
      // In f16, the bits 0x64 and then a byte are 1024 more than that byte.
      const u32 zero = 0x10001 * (0x6400 + (has_offsets(matrix_) ? 0 : 1 << (kBits - 1)));
      first = subtract_pairs(__byte_perm(quad, 0x64, 0x4140), zero);
      second = subtract_pairs(__byte_perm(quad, 0x64, 0x4342), zero);
    }
  }

  // A chunk of one tile of x, as this thread holds it.
  struct XChunk {
    uint4 terms[2][2];
    float2 scales;
  };

  DEVICE XChunk load_x(int tile, int chunk) const {
    const i64 place = (top_ / 8 + tile) * chunks_ + chunk;
    XChunk x = {};
    if (top_ + 8 * tile + lane_ / 4 < rows_) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        x.terms[0][half] = x_[place][0][half][lane_];
        if (two_terms_) x.terms[1][half] = x_[place][1][half][lane_];
      }
    }
    if (top_ + 8 * tile < rows_) x.scales = x_scales_[4 * place + lane_ % 4];
    return x;
  }

  // A chunk of one tile of codes, by 16 columns.
  using CodeChunk = u32[kChunk / 16][4];

  // sums += one group of the codes · that group of x
  DEVICE void multiply_group(float (&sums)[4], const CodeChunk& codes, const XChunk& x,
                             int group) const {
    const auto add_term = [&](const uint4(&term)[2]) {
      UNROLLED for (int i = group * kGroup / 16; i < (group + 1) * kGroup / 16; ++i) {
        const uint4& both = term[i / 2];
        multiply_add(sums, codes[i], i % 2 == 0 ? both.x : both.z, i % 2 == 0 ? both.y : both.w);
      }
    };
    add_term(x.terms[0]);
    if (two_terms_) add_term(x.terms[1]);
  }

  DEVICE void multiply_chunk(int first, int index, Sums& sums) const {
    CodeChunk codes[kShape.weight_tiles];
    CodeChunk ones;
    UNROLLED for (int i = 0; i < kChunk / 4; ++i) ones[i / 4][i % 4] = 0x3C003C00;
    Scaling scalings[kShape.weight_tiles][2][kChunkGroups];
    UNROLLED for (int i = 0; i < 2 * kShape.weight_tiles; ++i) {
      const int line = 8 * i + lane_ / 4;
      const u8* chunk = room_of(warp_) + line * kRoom.code_line + index * kChunkBytes;
      UNROLLED for (int j = 0; j < kChunk / 16; ++j)
          decode(chunk, 4 * j + lane_ % 4, codes[i / 2][j][i % 2], codes[i / 2][j][2 + i % 2]);
      UNROLLED for (int g = 0; g < kChunkGroups; ++g) {
        const int place = index * kChunkGroups + g;
        scalings[i / 2][i % 2][g] = {
            scales_at(kRoom.scales, line)[place],
            has_offsets(matrix_) ? scales_at(kRoom.offsets, line)[place] : 0};
      }
    }

    UNROLLED for (int tile = 0; tile < kShape.x_tiles; ++tile) {
      const XChunk x = load_x(tile, first + index);
      float chunk_sums[kShape.weight_tiles][4] = {};
      UNROLLED for (int g = 0; g < kChunkGroups; ++g) {
        UNROLLED for (int w = 0; w < kShape.weight_tiles; ++w) {
          float product[4] = {};
          multiply_group(product, codes[w], x, g);
          UNROLLED for (int j = 0; j < 4; ++j) chunk_sums[w][j] =
              fma(product[j], scalings[w][j / 2][g].scale, chunk_sums[w][j]);
        }
        if (!has_offsets(matrix_)) continue;
        // An offset meets the sum of its group of x, which is the product with ones.
        float x_sums[4] = {};
        multiply_group(x_sums, ones, x, g);
        UNROLLED for (int i = 0; i < 4 * kShape.weight_tiles; ++i) {
          float& sum = chunk_sums[i / 4][i % 4];
          sum = fma(x_sums[i % 4], scalings[i / 4][i % 4 / 2][g].offset, sum);
        }
      }
      UNROLLED for (int i = 0; i < 4 * kShape.weight_tiles; ++i) {
        float& sum = sums[i / 4][tile][i % 4];
        sum = fma(chunk_sums[i / 4][i % 4], i % 2 == 0 ? x.scales.x : x.scales.y, sum);
      }
    }
  }

  DEVICE static float& sum_at(int warp, int row, int line) {
    return reinterpret_cast<float*>(room_of(warp) + row * kRoom.sum_line)[line];
  }

  DEVICE void finish_tile(const Sums& total, const Ending& end) const {
    for_each_sum([&](int w, int x, int j) {
      sum_at(warp_, 8 * x + lane_ % 4 * 2 + j % 2, 16 * w + j / 2 * 8 + lane_ / 4) = total[w][x][j];
    });
    __syncthreads();
    constexpr int kLines = kShape.lines_of_group();
    const int rows = static_cast<int>(least(kShape.rows(), rows_ - top_));
    for (int i = local_id(); i < rows * kLines; i += tiles::kThreads) {
      const int line = i % kLines;
      float even_and_odd[2] = {};
      UNROLLED for (int sharer = 0; sharer < kShape.sharers; ++sharer) {
        const int warp = line / kShape.lines() * kShape.sharers + sharer;
        even_and_odd[sharer % 2] += sum_at(warp, i / kLines, line % kShape.lines());
      }
      const i64 width = matrix_.format.rows;
      if (left_ + line < width)
        finish(&end, top_ + i / kLines, left_ + line, width, even_and_odd[0] + even_and_odd[1]);
    }
  }

  const Matrix& matrix_;
  const int warp_ = threadIdx.x / TEAM;
  const int lane_ = threadIdx.x % TEAM;
  const int chunks_ = static_cast<int>(matrix_.format.columns / kChunk);
  const i64 rows_;
  const bool two_terms_;
  i64 top_, left_;
  const SpreadChunk* x_;
  const float2* x_scales_;
};

// `residents` groups must fit the registers of one multiprocessor.
#define TILE_KERNEL(name, family, bits, group, shape, residents)                                 \
  extern "C" __global__ __launch_bounds__(tiles::kThreads, residents) void name(                 \
      TENSOR(spread), i64 rows, MATRIX, ENDING, i64 two_terms) {                                 \
    OPEN(spread);                                                                                \
    OPEN_MATRIX_ON(matrix, nullptr);                                                             \
    OPEN_ENDING(end);                                                                            \
    TileProduct<Family::family, bits, group, tiles::shape>(matrix, spread, rows, two_terms != 0) \
        .run(book, end);                                                                         \
  }
#define TILE_KERNELS(name, family, bits, group)           \
  TILE_KERNEL(name##_few, family, bits, group, kFew, 4)   \
  TILE_KERNEL(name##_some, family, bits, group, kSome, 2) \
  TILE_KERNEL(name##_many, family, bits, group, kMany, 2)

ANYBIT_TENSOR_CORE_FORMATS(TILE_KERNELS)

#endif
