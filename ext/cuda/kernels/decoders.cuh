// From a brick in shared memory to the first operand of `mma`.
//
// A lane's 32 weights become 16 registers. Register r has line g if r is even and line g + 8 if it
// is odd, at the lane's inputs r / 2 · 2 and the next. So registers 4s to 4s + 3 are the operand of
// step s, and x needs no reordering: the lane's inputs 4s to 4s + 3 are the other operand.

// A plane gives each lane `bits` words, in vectors of up to four. The low halves of the words have
// the registers' first codes in order, and the high halves their second ones.
constexpr __device__ int place_of_word(int bits, int lane, int word) {
  return word / 4 * kWarp * 16 + 4 * (lane * (bits < 4 ? bits : 4) + word % 4);
}

template <int kBits>
struct Plane {
  u32 words[kBits];

  DEVICE explicit Plane(const u8* plane) {
    struct alignas(4 * (kBits < 4 ? kBits : 4)) Vector {
      u32 words[kBits < 4 ? kBits : 4];
    };
    UNROLLED
    for (int first = 0; first < kBits; first += 4) {
      const Vector vector = *(const Vector*)(plane + place_of_word(kBits, lane_id(), first));
      UNROLLED
      for (int i = 0; i < kBits && i < 4; ++i) words[first + i] = vector.words[i];
    }
  }

  // With the codes of register r at bit `to` of each half, among others.
  DEVICE u32 shifted(int r, int to) const {
    const int from = r * kBits % 16;
    return from >= to ? words[r * kBits / 16] >> (from - to) : words[r * kBits / 16] << (to - from);
  }
};

template <>
struct Plane<0> {
  DEVICE explicit Plane(const u8* /*plane*/) {}
  DEVICE u32 shifted(int /*r*/, int /*to*/) const { return 0; }
};

// Unsigned codes, less their middle.
template <int kCodeBits>
struct Affine {
  static constexpr int kBits = kCodeBits;
  static constexpr int kLow = kBits >= 8 ? 8 : kBits >= 4 ? 4 : 2;
  static constexpr int kMiddle = 1 << (kBits - 1);
  Plane<kLow> low;
  Plane<kBits - kLow> high;

  DEVICE Affine(const u8* codes, const PackedMatrix& /*m*/)
      : low(codes), high(codes + code_bytes(kLow)) {}

  // A code is not converted, but joined to a power of two in which its lowest bit counts 1. That
  // works for any place in a half's low byte, and so saves most shifts.
  DEVICE half2 values(int r) const {
    const int place = r * kLow % 8;
    const u32 power = (25 - place) << 10;
    u32 bits =
        mask_and_join(low.shifted(r, place), 0x10001 * ((1 << kLow) - 1) << place, 0x10001 * power);
    if (kBits > kLow) {
      const u32 mask = 0x10001 * ((1 << kBits) - (1 << kLow)) << place;
      bits = mask_and_join(high.shifted(r, place + kLow), mask, bits);
    }
    return __hsub2(as_halves(bits), as_halves(0x10001 * (power | kMiddle << place)));
  }
};

// Codes into a table of 16. Unlike in the other planes, byte r has both codes of register r.
struct Lookup {
  static constexpr int kBits = 4;
  static constexpr int kMiddle = 0;
  Plane<4> plane;
  const PackedMatrix& m;

  DEVICE Lookup(const u8* codes, const PackedMatrix& matrix) : plane(codes), m(matrix) {}

  // Four codes are looked up at once, so the compiler shares most of this between two registers.
  DEVICE half2 values(int r) const {
    const u32 word = plane.words[r / 4];
    const u32 in_eight = (word & 0x77777777) >> (r & 2) * 8;
    const u32 which_eight = mask_and_join(word >> 1, 0x44444444, 0x32103210) >> (r & 2) * 8;
    const auto bytes_from = [&](int first) {
      return select_bytes(select_bytes(m.table[first], m.table[first + 1], in_eight),
                          select_bytes(m.table[first + 2], m.table[first + 3], in_eight),
                          which_eight);
    };
    return as_halves(select_bytes(bytes_from(0), bytes_from(4), r % 2 == 0 ? 0x5140 : 0x7362));
  }
};

// As in `fp8_value`, 256 times too small.
struct Fp8 {
  static constexpr int kBits = 8;
  static constexpr int kMiddle = 0;
  Plane<8> plane;

  DEVICE Fp8(const u8* codes, const PackedMatrix& /*m*/) : plane(codes) {}
  DEVICE half2 values(int r) const {
    return as_halves(
        mask_and_join(plane.shifted(r, 7), 0x3F803F80, plane.shifted(r, 8) & 0x80008000));
  }
};

struct Floats {
  static constexpr int kBits = 16;
  static constexpr int kMiddle = 0;
  Plane<16> plane;

  DEVICE Floats(const u8* codes, const PackedMatrix& /*m*/) : plane(codes) {}
  DEVICE half2 values(int r) const { return as_halves(plane.words[r]); }
};

// The number of a lane's pair among a brick's scales.
DEVICE int pair_of_lane(const Scales& layout) { return lane_id() >> layout.shift; }

// The low bytes of `pair`, less `zero`.
DEVICE half2 bytes_as_halves(u32 pair, u32 zero) {
  return __hsub2(as_halves(select_bytes(pair, 0x64, 0x4140)),
                 as_halves(0x64006400 + 0x10001 * zero));
}

// One lane's part of a brick. A weight is its code's value · scale + offset.
template <class Decoder>
struct Brick {
  Decoder codes;
  // Those of line g and of line g + 8.
  half2 scale, offset = as_halves(0);

  DEVICE Brick(const u8* room, const PackedMatrix& m) : codes(room, m) {
    if (Decoder::kBits == 16) return;
    const u8* scales = room + code_bytes(Decoder::kBits);
    const int own = pair_of_lane(m.scales);
    const bool has_offsets = Decoder::kMiddle != 0 && m.scales.offsets_at >= 0;
    if (m.scales.upper_bytes == 0) {
      scale = as_halves(((const u32*)scales)[own]);
      if (has_offsets) offset = as_halves(((const u32*)(scales + m.scales.offsets_at))[own]);
      return;
    }
    const u32* upper = (const u32*)(scales + kScaleRoom - kUpperBytes) + lane_g();
    const bool in_nibbles = m.scales.offsets_at == 0;
    const u32 factors = ((const u16*)scales)[own] & (in_nibbles ? 0x0F0F : 0xFFFF);
    scale = __hmul2_rn(bytes_as_halves(factors ^ 0x8080, 128), as_halves(upper[0]));
    if (!has_offsets) return;
    const u32 pair = ((const u16*)(scales + m.scales.offsets_at))[own];
    offset = __hfma2(bytes_as_halves(in_nibbles ? pair >> 4 & 0x0F0F : pair, 0),
                     as_halves(upper[8]), __hmul2_rn(scale, __float2half2_rn(Decoder::kMiddle)));
  }

  DEVICE void decode(int step, u32 (&a)[4]) const {
    UNROLLED
    for (int i = 0; i < 4; ++i) {
      const half2 values = codes.values(4 * step + i);
      const auto of_line = [&](half2 both) {
        return i % 2 == 0 ? __low2half2(both) : __high2half2(both);
      };
      a[i] =
          as_bits(Decoder::kBits == 16 ? values : __hfma2(values, of_line(scale), of_line(offset)));
    }
  }
};

// Copies a tile's bricks to shared memory, one after the other. A warp does that together. Each
// lane takes 16 bytes of every 512 of the codes, and may take 16 of the scales or of the upper
// scales.
template <int kBits>
struct BrickStream {
  const u8 *codes, *scales;
  bool takes_upper, takes_scales;

  BrickStream() = default;
  DEVICE BrickStream(const PackedMatrix& m, const u8* tile, int first_brick) {
    const int own = 16 * lane_id(), in_upper = own - (kScaleRoom - kUpperBytes);
    takes_upper = in_upper >= 0 && in_upper < m.scales.upper_bytes;
    takes_scales = kBits != 16 && (takes_upper || own < m.scales.bytes);
    codes = tile + m.brick_at(first_brick) + own;
    scales = takes_upper ? tile + m.upper_at(first_brick) + in_upper : codes + code_bytes(kBits);
  }

  // `brick` is the number of the next one.
  DEVICE void fetch(const PackedMatrix& m, u32 brick, u8* room) {
    room += 16 * lane_id();
    UNROLLED
    for (int first = 0; first < code_bytes(kBits); first += 16 * kWarp) {
      if (first + 16 * lane_id() < code_bytes(kBits)) start_copy(room + first, codes + first);
    }
    if (takes_scales) start_copy(room + code_bytes(kBits), scales);
    const u32 brick_bytes = code_bytes(kBits) + m.scales.bytes;
    const bool ends_span = brick % kSpanBricks == kSpanBricks - 1;
    const u32 step = brick_bytes + (ends_span ? m.scales.upper_bytes : 0);
    codes += step;
    scales += !takes_upper ? step : ends_span ? step + (kSpanBricks - 1) * brick_bytes : 0;
  }
};
