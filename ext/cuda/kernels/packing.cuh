// From a matrix as it is stored to its bricks, once, while a model loads. The codes stay as they
// are. The scales of each line are brought into the range of f16 by a power of two.

// What brings `largest` to between 2¹⁴ and 2¹⁵, and what undoes that.
struct Rescaling {
  float factor, unit;

  DEVICE explicit Rescaling(float largest) {
    const u32 exponent = max(bits_from_float(largest) >> 23, 15U) - 14;
    unit = float_from_bits(exponent << 23);
    factor = float_from_bits((254 - exponent) << 23);
  }
};

// An infinity or a NaN must not take the other values' precision away.
DEVICE float max_of_finite(float largest, float value) {
  return isfinite(value) ? fmaxf(largest, fabsf(value)) : largest;
}

// The 16 weights of one lane in one line. Past the matrix's edges, they are zeros.
struct LaneWeights {
  const Matrix& m;
  i64 row, column;
  bool inside;

  DEVICE LaneWeights(const Matrix& matrix, i64 line, int brick)
      : m(matrix),
        row(line),
        column(brick * kBrickInputs + lane_t() * kLaneInputs),
        inside(line >= 0 && column < matrix.format.columns) {}

  DEVICE bool has(int i) const { return inside && column + i < m.format.columns; }
  DEVICE i64 group() const { return group_of(&m, row, column); }
  DEVICE float scale() const { return inside ? scale_of(&m, row, group()) : 0; }
  // For codes from which their middle has been taken.
  DEVICE float offset() const {
    if (!inside || m.format.family != Family_affine) return 0;
    const float middle = (float)(1 << (m.format.low_bits + m.format.high_bits - 1));
    return fma(scale(), middle, offset_of(&m, group(), scale()));
  }
  DEVICE float upper(Tensor halves) const {
    return inside && halves.dtype != kAbsent ? upper_level(&m, halves, group()) : 0;
  }
  DEVICE float plain(int i) const {
    return has(i) ? load(m.codes, row * m.format.columns + column + i) : 0;
  }

  // No f16 that is made of them is larger.
  DEVICE float bound(float largest_code) const {
    float largest = 0;
    if (m.format.family == Family_floats) {
      for (int i = 0; i < kLaneInputs; ++i) largest = max_of_finite(largest, plain(i));
      return largest;
    }
    if (m.format.scale_storage == ScaleStorage_two_level)
      largest = max_of_finite(max_of_finite(0, upper(m.nested_scales)), upper(m.nested_offset));
    return max_of_finite(largest, fabsf(scale()) * largest_code + fabsf(offset()));
  }

  // A codebook is given as 0 to 15, so that a code is its own value. Signed bytes become affine.
  DEVICE u32 code(int i, float factor) const {
    if (m.format.family == Family_floats) return float_to_half(plain(i) * factor);
    if (!has(i)) return 0;
    if (m.format.family == Family_affine || m.format.family == Family_lookup)
      return (u32)code_value(&m, row, column + i);
    return m.codes.data[row * m.format.columns + column + i] ^
           (m.format.family == Family_bytes ? 128 : 0);
  }
};

// Of the codes' bits from `lowest` on. The words have both lines, so the second half adds to them.
DEVICE void pack_plane(const LaneWeights& weights, int half, float factor, int lowest, int bits,
                       u8* plane) {
  for (int word = 0; word < bits; ++word) {
    u32* place = (u32*)(plane + place_of_word(bits, lane_id(), word));
    u32 fields = half == 0 ? 0 : *place;
    for (int r = word * 16 / bits; r < (word + 1) * 16 / bits; ++r) {
      for (int second = 0; r % 2 == half && second < 2; ++second) {
        const int at = weights.m.format.family == Family_lookup ? r % 4 * 8 + 4 * second
                                                                : r * bits % 16 + 16 * second;
        fields |= (weights.code(r / 2 * 2 + second, factor) >> lowest & ((1 << bits) - 1)) << at;
      }
    }
    *place = fields;
  }
}

DEVICE void pack_scales(const LaneWeights& weights, int half, float factor, const PackedMatrix& to,
                        u8* tile, int brick) {
  const Scales& layout = to.scales;
  if (layout.bytes == 0 || lane_id() % (1 << layout.shift) != 0) return;
  const Matrix& m = weights.m;
  u8* scales = tile + to.brick_at(brick) + code_bytes(to.bits);
  const int own = 2 * pair_of_lane(layout) + half;
  if (layout.upper_bytes == 0) {
    ((u16*)scales)[own] = float_to_half(weights.scale() * factor);
    if (layout.offsets_at > 0)
      ((u16*)(scales + layout.offsets_at))[own] = float_to_half(weights.offset() * factor);
    return;
  }
  scales[own] = weights.inside ? m.scales.data[weights.group()] : 0;
  if (layout.offsets_at > 0)
    scales[layout.offsets_at + own] = weights.inside ? m.offsets.data[weights.group()] : 0;
  if (brick % kSpanBricks != 0 || lane_t() != 0) return;
  u16* upper = (u16*)(tile + to.upper_at(brick)) + 2 * lane_g() + half;
  upper[0] = float_to_half(weights.upper(m.nested_scales) * factor);
  upper[kTileLines] = float_to_half(-weights.upper(m.nested_offset) * factor);
}

// A block for each tile. Its warps take the bricks in turns.
KERNEL(pack_half_tiles, (MATRIX, PackedMatrix to, HalfTiles lines)) {
  OPEN_MATRIX(matrix);
  SHARED(float, room, GROUP);
  const i64 expert = blockIdx.x / lines.tiles;
  const int line = blockIdx.x % lines.tiles * lines.step + lines.first_line + lane_g();
  const i64 row = line < lines.width ? expert * lines.width + line : -1;
  const i64 tile = expert * to.tiles + lines.first_tile + blockIdx.x % lines.tiles;

  float largest = 0;
  for (int brick = warp_id(); brick < to.bricks_in_tile; brick += TEAMS)
    largest = fmaxf(largest, LaneWeights(matrix, row, brick).bound(lines.largest_code));
  share(room, max_of_lanes(largest, 2));
  for (int warp = 0; warp < TEAMS; ++warp) largest = fmaxf(largest, room[warp * kWarp + lane_id()]);
  const Rescaling rescaling(largest);
  if (warp_id() == 0 && lane_t() == 0)
    to.units[tile * kTileLines + 8 * lines.half + lane_g()] = rescaling.unit * lines.unit;

  u8* start = to.bricks + tile * to.tile_bytes();
  const int low_bits = to.bits == 16 ? 16 : format.low_bits;
  for (int brick = warp_id(); brick < to.bricks_in_tile; brick += TEAMS) {
    const LaneWeights weights(matrix, row, brick);
    for (int lowest = 0; lowest < to.bits; lowest += low_bits) {
      pack_plane(weights, lines.half, rescaling.factor, lowest, min(low_bits, to.bits - lowest),
                 start + to.brick_at(brick) + code_bytes(lowest));
    }
    pack_scales(weights, lines.half, rescaling.factor, to, start, brick);
  }
}
