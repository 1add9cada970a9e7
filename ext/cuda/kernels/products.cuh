// Packed weights times rows in f16, on tensor cores. The weights are the first operand of `mma`,
// and the rows are the columns of its second, so eight rows cost as much as one.
//
// Every tiling sums an output in the same order. The bricks of its tile are cut into slices, whose
// number depends on the depth alone. Each slice is summed from zero, step by step, and then the
// slices are added in order. So an output depends on nothing but its row and its line.

// The rows and tiles of a block.
struct Work {
  const Product& p;
  Group group;
  int first_tile;

  DEVICE Work(const Product& product, int tiles) : p(product) {
    const u32 across = (p.weights.tiles + tiles - 1) / tiles;
    const u32 place = blockIdx.x / p.ways;
    first_tile = place % across * tiles;
    group = {0, 0, p.routes.slot_count};
    if (p.routes.slots == nullptr) return;
    wait_for_inputs();
    group = p.routes.groups[place / across];
  }

  // For rows past the last, that one's.
  DEVICE int slot(int row) const {
    row = min(row, group.count - 1);
    return p.routes.slots == nullptr ? row : p.routes.slots[group.first + row];
  }
  DEVICE int row_of_x(int row) const {
    return p.routes.sharing == 1 ? slot(row) : slot(row) / p.routes.sharing;
  }
  DEVICE const u16* x(int row) const { return p.x.values + (i64)row_of_x(row) * p.x.stride; }

  // Among the tiles of all experts. For tiles past the last, that one's.
  DEVICE i64 number_of(int tile) const {
    return (i64)max(group.expert, 0) * p.weights.tiles +
           min(first_tile + tile, p.weights.tiles - 1);
  }
  DEVICE const u8* weights(int tile) const {
    return p.weights.bricks + number_of(tile) * p.weights.tile_bytes();
  }
  DEVICE int first_brick(int slice) const {
    return group.expert < 0 ? 0 : slice * p.weights.bricks_in_tile / p.slices;
  }

  // Writes a lane's four sums of one of the block's tiles and eight rows.
  DEVICE void finish(int tile, int first_row, float4 sums) const {
    const int own_tile = first_tile + tile;
    if (own_tile >= p.weights.tiles) return;
    const Output to = own_tile >= p.outputs[2].first_tile   ? p.outputs[2]
                      : own_tile >= p.outputs[1].first_tile ? p.outputs[1]
                                                            : p.outputs[0];
    const int first_line = (own_tile - to.first_tile) * (p.paired ? 8 : kTileLines) + lane_g();
    const i64 first_bias = (i64)max(group.expert, 0) * to.width;

    // Value i is of row i % 2 and half i / 2. All loads come first, so that they overlap.
    float values[4] = {sums.x, sums.y, sums.z, sums.w}, gates[4], residuals[4];
    i64 places[4];
    UNROLLED
    for (int i = 0; i < 4; ++i) {
      const bool is_gate = p.paired && i >= 2;
      const int row = first_row + 2 * lane_t() + i % 2;
      const int line = is_gate ? first_line : first_line + i / 2 * 8;
      const Tensor bias = is_gate ? Tensor{p.outputs[1].bias, p.outputs[1].bias_dtype}
                                  : Tensor{to.bias, to.bias_dtype};
      const bool is_written = row < group.count && line < to.width && !is_gate;
      places[i] = is_written ? (i64)slot(row) * to.width + line : -1;
      gates[i] = is_written && to.gate != nullptr ? to.gate[places[i]] : 1;
      residuals[i] = is_written && to.residual != nullptr ? to.residual[places[i]] : -0.0f;
      const float unit = p.weights.units[number_of(tile) * kTileLines + i / 2 * 8 + lane_g()];
      values[i] = values[i] * unit * p.x.units[row_of_x(row)] +
                  load_or_zero(bias, first_bias + min(line, to.width - 1));
    }
    UNROLLED
    for (int i = 0; i < 2; ++i) gates[i] = p.paired ? values[2 + i] : gates[i];
    // The values take turns in one register, so that the activations' code is there only once.
#pragma unroll 1
    for (int turn = 0; turn < 4 && to.function != kUnchanged; ++turn) {
      const float first = p.paired && turn >= 2 ? 0 : activate(to.function, values[0]);
      UNROLLED
      for (int i = 0; i < 4; ++i) values[i] = i < 3 ? values[i + 1] : first;
    }
    UNROLLED
    for (int i = 0; i < 4; ++i) {
      if (places[i] >= 0)
        to.out[places[i]] = group.expert < 0 ? 0 : values[i] * gates[i] + residuals[i];
    }
  }
};

// A warp's sums for kTiles tiles and kEights times eight rows.
template <int kTiles, int kEights>
struct Sums {
  float values[kTiles][kEights][4] = {};

  // Adds a brick of each tile. `x(eight, half)` gives the lane's first or last eight inputs.
  template <class Decoder, class Inputs>
  DEVICE void add_bricks(const u8* rooms, const PackedMatrix& m, const Inputs& x) {
    static_assert(kTiles <= 2);
    const Brick<Decoder> bricks[2] = {{rooms, m},
                                      {rooms + (kTiles - 1) * brick_room(Decoder::kBits), m}};
    UNROLLED
    for (int half = 0; half < 2; ++half) {
      uint4 b[kEights];
      UNROLLED
      for (int n = 0; n < kEights; ++n) b[n] = x(n, half);
      UNROLLED
      for (int step = 0; step < 2; ++step) {
        UNROLLED
        for (int tile = 0; tile < kTiles; ++tile) {
          u32 a[4];
          bricks[tile].decode(2 * half + step, a);
          UNROLLED
          for (int n = 0; n < kEights; ++n)
            mma(values[tile][n], a, step == 0 ? b[n].x : b[n].z, step == 0 ? b[n].y : b[n].w);
        }
      }
    }
  }

  DEVICE void add(const Sums& slice) {
    UNROLLED
    for (int i = 0; i < kTiles * kEights * 4; ++i) {
      values[i / 4 / kEights][i / 4 % kEights][i % 4] +=
          slice.values[i / 4 / kEights][i / 4 % kEights][i % 4];
    }
  }

  // In shared memory, where a loop can go through them without being unrolled.
  static DEVICE float4& kept(int warp, int index) {
    return ((float4*)shared_memory)[(warp * kTiles * kEights + index) * kWarp + lane_id()];
  }
  DEVICE void keep() const {
    __syncthreads();
    UNROLLED
    for (int i = 0; i < kTiles * kEights; ++i) {
      const float (&four)[4] = values[i / kEights][i % kEights];
      kept(warp_id(), i) = {four[0], four[1], four[2], four[3]};
    }
    __syncthreads();
  }
};

// For few rows, where all that counts is to keep the memory busy. Each warp streams one slice of
// its tiles by itself, and reads x from the cache.
template <class Decoder, Tiling kTiling>
DEVICE void multiply_few(const Work& work, int first_row) {
  constexpr int kTiles = kTiling.tiles, kEights = kTiling.eights;
  constexpr int kStages = kTiling.stages(Decoder::kBits), kRoom = brick_room(Decoder::kBits);
  const Product& p = work.p;
  const int begin = work.first_brick(warp_id() % p.slices);
  const int end = work.first_brick(warp_id() % p.slices + 1);
  const auto rooms = [&](u32 brick) {
    return shared_memory + (warp_id() * kStages + brick % kStages) * kTiles * kRoom;
  };
  BrickStream<Decoder::kBits> streams[kTiles];
  UNROLLED
  for (int i = 0; i < kTiles; ++i)
    streams[i] = {p.weights, work.weights(warp_id() / p.slices * kTiles + i), begin};
  const auto fetch = [&](int brick) {
    UNROLLED
    for (int i = 0; i < kTiles; ++i) {
      if (brick < end) streams[i].fetch(p.weights, brick, rooms(brick) + i * kRoom);
    }
    end_batch_of_copies();
  };
  // The weights never change, so they are on their way while the kernel before still runs.
  UNROLLED
  for (int i = 0; i < kStages - 1; ++i) fetch(begin + i);
  wait_for_inputs();

  const uint4* x[kEights];
  UNROLLED
  for (int n = 0; n < kEights; ++n)
    x[n] = (const uint4*)(work.x(first_row + 8 * n + lane_g()) + lane_t() * kLaneInputs);
  // x comes a brick ahead.
  uint4 inputs[kEights][2], next[kEights][2];
  const auto read_x = [&](int brick) {
    UNROLLED
    for (int i = 0; i < 2 * kEights; ++i) next[i / 2][i % 2] = x[i / 2][8 * brick + i % 2];
  };
  read_x(begin);
  Sums<kTiles, kEights> sums;
#pragma unroll 1
  for (int brick = begin; brick < end; ++brick) {
    UNROLLED
    for (int i = 0; i < 2 * kEights; ++i) inputs[i / 2][i % 2] = next[i / 2][i % 2];
    read_x(min(brick + 1, end - 1));
    wait_for_copies<kStages - 2>();
    __syncwarp();
    fetch(brick + kStages - 1);
    sums.template add_bricks<Decoder>(rooms(brick), p.weights,
                                      [&](int n, int half) { return inputs[n][half]; });
  }

  sums.keep();
#pragma unroll 1
  for (int i = warp_id(); i < kTiling.block_tiles(p.slices) * kEights; i += kProductWarps) {
    float4 total = {};
    for (int slice = 0; slice < p.slices; ++slice) {
      const float4 part =
          sums.kept(i / (kTiles * kEights) * p.slices + slice, i % (kTiles * kEights));
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    work.finish(i / kEights, first_row + i % kEights * 8, total);
  }
}

// For many rows. A block brings x and eight tiles into shared memory together. Each warp takes two
// of the tiles and half of the rows, and goes through the slices one after the other.
template <class Decoder, Tiling kTiling>
DEVICE void multiply_many(const Work& work, int first_row) {
  constexpr int kEights = kTiling.eights, kRows = kTiling.rows();
  constexpr int kStages = kTiling.stages(Decoder::kBits), kRoom = brick_room(Decoder::kBits);
  const Product& p = work.p;
  const int bricks = work.first_brick(p.slices);
  const auto rooms = [](u32 brick) {
    return shared_memory + brick % kStages * kTiling.stage_bytes(Decoder::kBits);
  };
  // A row is eight pieces of 16 bytes. In odd rows neighbours swap, so that no two lanes which read
  // together meet in a bank.
  const auto piece = [&](int brick, int row, int index) {
    return (uint4*)(rooms(brick) + kProductWarps * kRoom) + 8 * row + (index ^ (row & 1));
  };
  BrickStream<Decoder::kBits> stream(p.weights, work.weights(warp_id()), 0);
  const u16* x[kRows / 32];
  UNROLLED
  for (int i = 0; i < kRows / 32; ++i)
    x[i] = work.x(first_row + 32 * i + threadIdx.x / 8) + threadIdx.x % 8 * 8;
  const auto fetch = [&](int brick) {
    if (brick < bricks) {
      stream.fetch(p.weights, brick, rooms(brick) + warp_id() * kRoom);
      UNROLLED
      for (int i = 0; i < kRows / 32; ++i)
        start_copy(piece(brick, 32 * i + threadIdx.x / 8, threadIdx.x % 8),
                   x[i] + brick * kBrickInputs);
    }
    end_batch_of_copies();
  };
  wait_for_inputs();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) fetch(i);

  const int own_tile = warp_id() % 4 * 2;
  const int own_row = warp_id() / 4 * 8 * kEights;
  Sums<2, kEights> total;
#pragma unroll 1
  for (int slice = 0, brick = 0; slice < p.slices; ++slice) {
    Sums<2, kEights> sums;
#pragma unroll 1
    for (const int end = work.first_brick(slice + 1); brick < end; ++brick) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      fetch(brick + kStages - 1);
      if (first_row + own_row >= work.group.count) continue;
      sums.template add_bricks<Decoder>(
          rooms(brick) + own_tile * kRoom, p.weights, [&](int n, int half) {
            return *piece(brick, own_row + 8 * n + lane_g(), 2 * lane_t() + half);
          });
    }
    total.add(sums);
  }

  total.keep();
#pragma unroll 1
  for (int i = 0; i < 2 * kEights; ++i) {
    work.finish(own_tile + i / kEights, first_row + own_row + i % kEights * 8,
                total.kept(warp_id(), i));
  }
}

// The blocks go by group, tiles, and way. Those of one tile run together, and share it in the
// cache.
template <class Decoder, Tiling kTiling>
DEVICE void multiply(const Product& p) {
  let_next_kernel_start();
  const Work work(p, kTiling.block_tiles(p.slices));
#pragma unroll 1
  for (int row = blockIdx.x % p.ways * kTiling.rows(); row < work.group.count;
       row += p.ways * kTiling.rows()) {
    if constexpr (kTiling.splits_depth) {
      multiply_few<Decoder, kTiling>(work, row);
    } else {
      multiply_many<Decoder, kTiling>(work, row);
    }
    __syncthreads();
  }
}

#define PRODUCT(tiling, splits_depth, tiles, eights, name, Decoder) \
  OWN_KERNEL(name##_##tiling, kProductWarps* kWarp,                 \
             eights == 1   ? 3                                      \
             : eights == 2 ? 2                                      \
                           : 1,                                     \
             const __grid_constant__ Product p) {                   \
    multiply<Decoder, Tiling{splits_depth, tiles, eights}>(p);      \
  }
#define PRODUCTS(name, Decoder) ANYBIT_TILINGS(PRODUCT, name, Decoder)
ANYBIT_DECODERS(PRODUCTS)
