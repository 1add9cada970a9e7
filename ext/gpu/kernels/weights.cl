// A matrix of weights in any format, read as it is stored. anybit/ops/format.hpp says what the
// formats mean, and the build makes their enums from it.

enum { kAnyFamily = -1 };

// The host has the same two structs.
typedef struct {
  i64 rows, columns;
  i64 row_bytes;     // Of the codes, if rows begin on whole bytes.
  i64 group_stride;  // Weight (row, column) is in group (row · stride + column) >> shift.
  i32 group_shift;
  i32 family, scale_storage, offset_storage;
  i32 low_bits, high_bits;  // Of the two planes of affine codes. Their sum is `bits`.
  float per_unit;
} Format;

typedef struct {
  float values[16];
} Codebook;

// An index into a parameter would make each thread copy it to slow memory.
DEVICE float entry_of(const Codebook* book, int code) {
  float entry = 0;
  UNROLLED
  for (int i = 0; i < 16; ++i) entry = i == code ? book->values[i] : entry;
  return entry;
}

typedef struct {
  Format format;
  Tensor codes, scales, nested_scales, nested_code, nested_offset, offsets;
  LOCAL const float* codebook;  // In local memory, since each thread looks up other codes.
} Matrix;

#define MATRIX                                                               \
  TENSOR(codes), TENSOR(scales), TENSOR(nested_scales), TENSOR(nested_code), \
      TENSOR(nested_offset), TENSOR(offsets), Format format, Codebook book
#define OPEN_MATRIX_ON(name, codebook)                                     \
  OPEN(codes);                                                             \
  OPEN(scales);                                                            \
  OPEN(nested_scales);                                                     \
  OPEN(nested_code);                                                       \
  OPEN(nested_offset);                                                     \
  OPEN(offsets);                                                           \
  const Matrix name = {format,      codes,         scales,  nested_scales, \
                       nested_code, nested_offset, offsets, codebook}
#define OPEN_MATRIX(name)                                                  \
  SHARED(float, codebook, 16);                                             \
  if (local_id() < 16) codebook[local_id()] = entry_of(&book, local_id()); \
  group_barrier();                                                         \
  OPEN_MATRIX_ON(name, codebook)

// A weight is its code's value · scale + offset.
typedef struct {
  float scale, offset;
} Scaling;

DEVICE i64 group_of(const Matrix* m, i64 row, i64 column) {
  return (row * m->format.group_stride + column) >> m->format.group_shift;
}

// Of the 256 weights that a group with two-level scales lies in.
DEVICE float upper_level(const Matrix* m, Tensor halves, i64 group) {
  return half_to_float(AS(u16, halves)[group >> (8 - m->format.group_shift)]);
}

// An e4m3 code's bits are those of an f16 that is 256 times as small.
DEVICE float fp8_value(u32 code) {
  return 256 * half_to_float((u16)((code & 128) << 8 | (code & 127) << 7));
}

DEVICE float scale_of(const Matrix* m, i64 row, i64 group) {
  const int storage = m->format.scale_storage;
  if (storage == ScaleStorage_plain) return load(m->scales, group);
  const int byte = m->scales.data[storage == ScaleStorage_nibbles ? group >> 1 : group];
  if (storage == ScaleStorage_fp8) return fp8_value(byte) * AS(float, m->nested_scales)[row];
  if (storage == ScaleStorage_powers) return float_from_bits((u32)byte << 23);
  if (storage == ScaleStorage_nested) {
    return AS(float, m->nested_code)[byte] * AS(float, m->nested_scales)[group >> 8] +
           AS(float, m->nested_offset)[0];
  }
  const int factor = storage == ScaleStorage_nibbles ? 2 * (byte >> (group & 1) * 4 & 15) + 1
                     : m->format.offset_storage == OffsetStorage_shared ? byte & 15
                                                                        : (i8)byte;
  return (float)factor * upper_level(m, m->nested_scales, group);
}

DEVICE float offset_of(const Matrix* m, i64 group, float scale) {
  const int storage = m->format.offset_storage;
  if (storage == OffsetStorage_none) return -0.0f;  // Which leaves a zero its sign.
  if (storage == OffsetStorage_middle)
    return -scale * (float)(1 << (m->format.low_bits + m->format.high_bits - 1));
  if (storage == OffsetStorage_zero_points) return -scale * (float)m->offsets.data[group];
  if (storage == OffsetStorage_plain) return load(m->offsets, group);
  const int factor =
      storage == OffsetStorage_shared ? m->scales.data[group] >> 4 : m->offsets.data[group];
  return -upper_level(m, m->nested_offset, group) * (float)factor;
}

// NVIDIA's compiler copies a loop for each mix of the settings that stay the same in it, which
// takes it many minutes. So these seem to depend on the group.
DEVICE Scaling scaling_of(const Matrix* m, i64 row, i64 column) {
  const i64 group = group_of(m, row, column);
  const int zero = group < 0;
  Matrix same = *m;
  same.format.scale_storage += zero;
  same.format.offset_storage += zero;
  same.scales.dtype += zero;
  same.offsets.dtype += zero;
  const float scale = scale_of(&same, row, group);
  const Scaling scaling = {scale * m->format.per_unit, offset_of(&same, group, scale)};
  return scaling;
}

// A *quad* is four neighbouring codes, a byte each. This is quad `index` of a plane of `bits` bits,
// out of the plane's word number `index · bits / 8`.
DEVICE u32 quad_in_word(u32 word, int bits, int index) {
  return word >> (index * bits % 8) & 0x01010101u * ((1u << bits) - 1);
}

DEVICE int field_in_plane(GLOBAL const u8* plane, int bits, int i) {
  return (int)(quad_in_word(plane[i / 4 * bits / 8 * 4 + i % 4], bits, i / 4) & 255);
}

// The run of 64 affine codes that holds a column.
DEVICE GLOBAL const u8* run_of(const Matrix* m, i64 row, i64 column) {
  const int run_bytes = 8 * (m->format.low_bits + m->format.high_bits);
  return m->codes.data + row * m->format.row_bytes + (column >> 6) * run_bytes;
}

// Quad `index` of a run of `VectorCodes`.
DEVICE u32 vector_quad(const Matrix* m, GLOBAL const u8* run, int bits, int index) {
  const int count = bits < 24 ? 8 : 16, sign_bytes = bits < 16 ? 1 : 8;
  const int vector = index * count / 16;
  int entry = run[sign_bytes + vector];
  for (int at = sign_bytes + count, bit = 8; at < bits; at += count / 8, ++bit)
    entry |= (run[at + vector / 8] >> vector % 8 & 1) << bit;
  GLOBAL const u8* both = m->nested_code.data + 2 * entry;
  const u32 fields = (u32)(both[0] | both[1] << 8) >> (count == 8 ? index % 2 * 4 : 0);
  const u32 low = count == 8 ? (fields & 0x0303) | (fields & 0x0C0C) << 14
                             : (fields & 0x0707) | (fields & 0x7070) << 12;
  if (sign_bytes == 1) return low | (run[0] >> vector & 1) * 0x08080808u;
  GLOBAL const u8* four = run + index / 8 * 4;
  const u32 signs = (u32)four[0] | (u32)four[1] << 8 | (u32)four[2] << 16 | (u32)four[3] << 24;
  return low | (signs >> (index % 2 * 4 + index / 2 % 4) & 0x01010101u) << 3;
}

// The same for `TernaryCodes`.
DEVICE u32 ternary_quad(GLOBAL const u8* run, int index) {
  const int n = index < 12 ? index % 4 : 4;
  const u32 power = n == 0 ? 1 : n == 1 ? 3 : n == 2 ? 9 : n == 3 ? 27 : 81;
  u32 quad = 0;
  UNROLLED
  for (int i = 0; i < 4; ++i) {
    const u32 byte = run[index == 15 ? 12 : (index < 12 ? index / 4 : index - 12) * 4 + i];
    quad |= (index == 15 ? byte >> 2 * i & 3 : (byte * power & 255) * 3 >> 8) << 8 * i;
  }
  return quad;
}

// The quad from a column on, in either of those two families.
DEVICE u32 shared_quad(const Matrix* m, int family, i64 row, i64 column) {
  const int bits = m->format.low_bits + m->format.high_bits;
  GLOBAL const u8* run = m->codes.data + row * m->format.row_bytes + (column >> 6) * bits;
  const int index = ((int)column & 63) / 4;
  return family == Family_vectors ? vector_quad(m, run, bits, index) : ternary_quad(run, index);
}

DEVICE float code_value(const Matrix* m, i64 row, i64 column) {
  const Format* format = &m->format;
  const i64 i = row * format->columns + column;
  if (format->family == Family_lookup)
    return m->codebook[m->codes.data[i >> 1] >> (i & 1 ? 0 : 4) & 15];
  if (format->family == Family_bytes) return (float)AS(i8, m->codes)[i];
  if (format->family == Family_fp8) return fp8_value(m->codes.data[i]);
  if (format->family == Family_vectors || format->family == Family_ternary)
    return m->codebook[shared_quad(m, format->family, row, column) >> 8 * (column & 3) & 15];
  GLOBAL const u8* run = run_of(m, row, column);
  const int low = field_in_plane(run, format->low_bits, (int)column & 63);
  if (format->high_bits == 0) return (float)low;
  const int high = field_in_plane(run + 8 * format->low_bits, format->high_bits, (int)column & 63);
  return (float)(low | high << format->low_bits);
}

DEVICE float weight_at(const Matrix* m, i64 row, i64 column) {
  if (m->format.family == Family_floats) return load(m->codes, row * m->format.columns + column);
  const Scaling scaling = scaling_of(m, row, column);
  return fma(code_value(m, row, column), scaling.scale, scaling.offset);
}

// A thread per weight: the rows that `ids` names, or without it all of them.
KERNEL(expand_rows, (MATRIX, TENSOR(ids), TENSOR(out), i64 size)) {
  OPEN_MATRIX(matrix);
  OPEN(ids);
  OPEN(out);
  const i64 i = global_id();
  if (i >= size) return;
  const i64 row = ids.dtype == kAbsent ? i / format.columns : load_integer(ids, i / format.columns);
  store(out, i, weight_at(&matrix, row, i % format.columns));
}

// The weights that a thread loads at a time. No group is shorter.
#define RUN 16

DEVICE void load_words(GLOBAL const u8* from, u32* words) {
  const uint4 all = *(GLOBAL const uint4*)from;
  words[0] = all.x;
  words[1] = all.y;
  words[2] = all.z;
  words[3] = all.w;
}

// Converting is slow on a GPU. This puts the byte in the last bits of 2²³.
DEVICE float byte_value(u32 word, int index, float zero) {
  return float_from_bits(0x4B000000 | (word >> 8 * index & 255)) - (0x1p23f + zero);
}

DEVICE void load_floats(const Matrix* m, GLOBAL const u8* row, i64 column, float* run) {
  u32 words[RUN];
  if (m->codes.dtype == kF32) {
    UNROLLED
    for (int j = 0; j < RUN; j += 4) load_words(row + 4 * (column + j), words + j);
    UNROLLED
    for (int j = 0; j < RUN; ++j) run[j] = float_from_bits(words[j]);
    return;
  }
  UNROLLED
  for (int j = 0; j < RUN; j += 8) load_words(row + 2 * (column + j), words + j / 2);
  UNROLLED
  for (int j = 0; j < RUN; ++j) {
    const u32 bits = words[j / 2] >> 16 * (j % 2);
    run[j] = m->codes.dtype == kF16 ? half_to_float((u16)bits) : float_from_bits(bits << 16);
  }
}

DEVICE u32 affine_quad(GLOBAL const u32* run, int low_bits, int high_bits, int index) {
  const u32 low = quad_in_word(run[index * low_bits / 8], low_bits, index);
  if (high_bits == 0) return low;
  return low | quad_in_word(run[2 * low_bits + index * high_bits / 8], high_bits, index)
                   << low_bits;
}

// The RUN weights from `column` on, and zeros past the row's end. With a constant for `family`,
// the loads are wide: the codes must be aligned to 16, and a row must be whole runs.
DEVICE void load_run(const Matrix* m, int family, i64 row, i64 column, float* run) {
  if (family == kAnyFamily) {
    _Pragma("unroll 1") for (int j = 0; j < RUN; ++j) run[j] =
        column + j < m->format.columns ? weight_at(m, row, column + j) : 0.0f;
    return;
  }
  GLOBAL const u8* codes = m->codes.data + row * m->format.row_bytes;
  if (family == Family_floats) {
    load_floats(m, codes, column, run);
    return;
  }
  const bool shared = family == Family_vectors || family == Family_ternary;
  u32 words[RUN / 4];
  if (family == Family_lookup) {
    const uint2 both = *(GLOBAL const uint2*)(codes + (column >> 1));
    words[0] = both.x;
    words[1] = both.y;
  } else if (family == Family_affine) {
    UNROLLED
    for (int j = 0; j < RUN / 4; ++j) {
      words[j] = affine_quad((GLOBAL const u32*)run_of(m, row, column), m->format.low_bits,
                             m->format.high_bits, ((int)column & 63) / 4 + j);
    }
  } else if (shared) {
    UNROLLED
    for (int j = 0; j < RUN / 4; ++j) words[j] = shared_quad(m, family, row, column + 4 * j);
  } else {
    load_words(codes + column, words);
  }
  const Scaling scaling = scaling_of(m, row, column);
  UNROLLED
  for (int j = 0; j < RUN; ++j) {
    const float value = family == Family_lookup  ? m->codebook[words[j / 8] >> 4 * (j % 8 ^ 1) & 15]
                        : shared                 ? m->codebook[words[j / 4] >> 8 * (j % 4) & 15]
                        : family == Family_bytes ? byte_value(words[j / 4] ^ 0x80808080, j % 4, 128)
                        : family == Family_fp8   ? fp8_value(words[j / 4] >> 8 * (j % 4))
                                                 : byte_value(words[j / 4], j % 4, 0);
    run[j] = fma(value, scaling.scale, scaling.offset);
  }
}
