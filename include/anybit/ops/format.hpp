// How a matrix of weights is stored, as data. Kernels are written for each family, so a new format
// of a known family needs none.
#pragma once

#include <algorithm>
#include <bit>

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// What a code stands for. In all but `lookup`, each row has groups of its own; its last may be
/// short.
enum class Family : std::uint8_t {
  /// The weight itself, in any floating-point dtype. There are no scales.
  floats,
  /// codebook[code] · scale / unit. The matrix is flattened. Two codes share a byte, the earlier
  /// one in the high nibble, and groups pay no heed to rows.
  lookup,
  /// code · scale / unit, for an i8 code.
  bytes,
  /// code · scale + offset, for an unsigned code of 1 to 6 bits, or 8. See `CodePlanes`.
  affine,
  /// code · scale / unit, for a float of 8 bits: a sign, 4 of exponent and 3 of mantissa. Every
  /// code is a number, up to ±480.
  fp8,
  /// codebook[code] · scale / unit, where one index into a *grid* gives the codes of 4 or 8
  /// neighbours. The grid is the tensor `nested_code`. See `VectorCodes`.
  vectors,
  /// codebook[code] · scale / unit, for a code of 0, 1 or 2. See `TernaryCodes`.
  ternary,
};
constexpr std::array<std::string_view, 7> names_of(Family /*any*/) {
  return {"floats", "lookup", "bytes", "affine", "fp8", "vectors", "ternary"};
}

enum class ScaleStorage : std::uint8_t {
  plain,      ///< In any floating-point dtype.
  nested,     ///< u8, for nested_code[u8] · nested_scales + nested_offset: double quantization.
  powers,     ///< u8, for 2^(u8 - 127). But 0 stands for 0, and 255 for infinity.
  two_level,  ///< i8, times the f16 of `nested_scales` that kTwoLevelSpan weights share.
  nibbles,    ///< The same with 2n + 1 for a nibble n. The earlier group has the low one.
  fp8,        ///< u8, a code of the family `fp8`, times the f32 of `nested_scales` for its row.
};
constexpr std::array<std::string_view, 6> names_of(ScaleStorage /*any*/) {
  return {"plain", "nested", "powers", "two_level", "nibbles", "fp8"};
}

/// What a group of `affine` adds to its weights. It is an f32.
enum class OffsetStorage : std::uint8_t {
  none,         ///< For the other families.
  middle,       ///< -scale · 2^(bits - 1). Nothing is stored.
  zero_points,  ///< -scale · offsets, which are u8.
  plain,        ///< `offsets`, in the dtype of plain scales.
  two_level,    ///< -offsets · nested_offset, stored as two-level scales are.
  shared,       ///< The same, but a scale's byte holds both: this in its high nibble.
};
constexpr std::array<std::string_view, 6> names_of(OffsetStorage /*any*/) {
  return {"none", "middle", "zero_points", "plain", "two_level", "shared"};
}

/// So many nested scales share one of `nested_scales`.
inline constexpr std::int64_t kNestedBlock = 256;
inline constexpr std::int64_t kTwoLevelSpan = 256;

struct WeightFormat {
  Family family = Family::floats;
  /// Of a code; for `vectors` and `ternary`, of eight weights. It is 0 for `floats`.
  std::int64_t bits = 0;
  /// How many neighbours in a row share a scale: a power of two from 16 to 4096. Except for
  /// `lookup`, it may also be 0, a whole row.
  std::int64_t group = 0;
  ScaleStorage scale_storage = ScaleStorage::plain;
  float unit = 1;
  std::array<float, 16> codebook{};
  OffsetStorage offset_storage = OffsetStorage::none;
  ANYBIT_ATTRIBUTES(family, bits, group, scale_storage, unit, codebook, offset_storage);

  bool operator==(const WeightFormat& other) const = default;

  /// Whether a row is whole runs of 64 weights, of `bits` bytes each.
  constexpr bool codes_share_bits() const {
    return family == Family::vectors || family == Family::ternary;
  }
  constexpr bool has_two_level_scales() const {
    return scale_storage == ScaleStorage::two_level || scale_storage == ScaleStorage::nibbles;
  }
  /// What the length of a row must be a multiple of.
  constexpr std::int64_t row_multiple() const {
    if (has_two_level_scales()) return kTwoLevelSpan;
    return std::max<std::int64_t>(codes_share_bits() ? 64 : 1,
                                  scale_storage == ScaleStorage::fp8 ? group : 1);
  }
  bool has_two_level_offsets() const {
    return offset_storage == OffsetStorage::two_level || offset_storage == OffsetStorage::shared;
  }
};

/// The tensors that hold one matrix, or their types or positions.
template <class T>
struct MatrixInputs {
  T codes, scales, nested_scales, nested_code, nested_offset, offsets;
};
using StoredMatrix = MatrixInputs<const Tensor&>;
inline StoredMatrix referring_to(const MatrixInputs<Tensor>& m) {
  return {m.codes, m.scales, m.nested_scales, m.nested_code, m.nested_offset, m.offsets};
}

template <class T>
constexpr std::array<std::remove_cvref_t<T>, 6> in_order(const MatrixInputs<T>& m) {
  return {m.codes, m.scales, m.nested_scales, m.nested_code, m.nested_offset, m.offsets};
}

/// With `function` applied to each member.
template <class T, class Function>
auto transformed(const MatrixInputs<T>& m, const Function& function) {
  return MatrixInputs<decltype(function(m.codes))>{
      function(m.codes),       function(m.scales),        function(m.nested_scales),
      function(m.nested_code), function(m.nested_offset), function(m.offsets)};
}

/// Where the bits of `affine` codes are. A row is padded to whole runs of 64 codes. A run is a
/// *plane* with the low bits of its codes, and then one with the high bits, if there are any:
///
///   a plane of 2 bits    byte 0     byte 1     byte 2     byte 3     byte 4
///   codes, low end first 0 4 8 12   1 5 9 13   2 6 10 14  3 7 11 15  16 20 24 28  ...
///
/// So a shift and a mask turn a 32-bit word into four neighbouring codes, a byte each.
struct CodePlanes {
  static constexpr std::int64_t kRun = 64;
  int low;
  int high;

  constexpr explicit CodePlanes(std::int64_t bits)
      : low(static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(bits)))),
        high(static_cast<int>(bits) - low) {}

  constexpr std::int64_t run_bytes() const { return kRun / 8 * (low + high); }
  constexpr std::int64_t row_bytes(std::int64_t columns) const {
    return ceil_div(columns, kRun) * run_bytes();
  }
};

/// Where the bits of `vectors` are. A *vector* is `length` neighbouring weights. A run of 64
/// weights is `bits` bytes:
///
///   signs     8 bytes, with the top bit of each weight's code; or 1, with a bit for each vector
///   indices   a byte for each vector: the low 8 bits of its index
///   planes    for each further bit of the indices, that bit of every vector, low end first
///
/// An entry of the grid is two bytes, for the even and the odd weights of a vector. They hold the
/// low 2 or 3 bits of its codes, in fields of 16 / length bits from the low end.
struct VectorCodes {
  static constexpr std::int64_t kRun = 64;
  static constexpr std::array kBits{12, 16, 17, 18, 24, 26};
  int length;
  int sign_bytes;
  int index_bits;

  constexpr explicit VectorCodes(std::int64_t bits)
      : length(bits < 24 ? 8 : 4),
        sign_bytes(bits < 16 ? 1 : 8),
        index_bits((static_cast<int>(bits) - sign_bytes) * length / 8) {}

  /// The vectors in a run.
  constexpr int count() const { return static_cast<int>(kRun) / length; }
  /// Where an entry of the grid, as 16 bits, has the low bits of weight i of its vector; and those.
  constexpr int field_bit(int i) const { return i % 2 * 8 + i / 2 * 16 / length; }
  constexpr std::size_t field(std::uint16_t entry, int i) const {
    return entry >> field_bit(i) & (length == 8 ? 3U : 7U);
  }
  /// The bit of the signs that belongs to weight i of a run. Eight bytes are in the order in which
  /// one shift puts eight signs at the tops of the nibbles of a word.
  constexpr int sign_bit(int i) const {
    return sign_bytes == 1 ? i / 8 : i / 32 * 32 + i % 4 * 8 + (i & 4) + i / 8 % 4;
  }
};

/// Where the digits of `ternary` are. Four neighbouring codes are a *quad*, and a run of 16 quads
/// is three words and a byte. Word w has quads 4w to 4w + 3, and then quad 12 + w, as the five
/// digits of its bytes. Each byte is a fraction in base 3, rounded up. The last byte has the last
/// quad, in fields of 2 bits from the low end.
struct TernaryCodes {
  static constexpr std::int64_t kRun = 64;
  static constexpr int kBits = 13;

  /// For code i of a run, up to 59.
  static constexpr int byte_of(int i) { return (i < 48 ? i / 16 : i / 4 - 12) * 4 + i % 4; }
  static constexpr int place_of(int i) { return i < 48 ? i / 4 % 4 : 4; }
  static constexpr int digit(std::uint8_t byte, int place) {
    constexpr std::array kPowers{1, 3, 9, 27, 81};
    return static_cast<std::uint8_t>(byte * kPowers[static_cast<std::size_t>(place)]) * 3 / 256;
  }
};

/// What a code of the family `fp8` stands for.
constexpr float fp8_value(std::uint8_t code) {
  const int exponent = code >> 3 & 15;
  const int whole = exponent == 0 ? (code & 7) << 1 : (8 + (code & 7)) << exponent;
  return static_cast<float>(whole) / (code < 128 ? 1024.0F : -1024.0F);
}

/// Says which scale belongs to a weight of a matrix [rows, columns].
class GroupIndex {
 public:
  GroupIndex(const WeightFormat& format, std::int64_t columns)
      : shift_(format.group == 0 ? 62 : std::countr_zero(static_cast<std::uint64_t>(format.group))),
        stride_(format.family == Family::lookup ? columns : round_up_to_groups(format, columns)),
        whole_rows_(format.group == 0) {}

  std::int64_t operator()(std::int64_t row, std::int64_t column) const {
    return whole_rows_ ? row : (row * stride_ + column) >> shift_;
  }
  /// How many scales there are.
  std::int64_t count(std::int64_t rows) const {
    return whole_rows_ ? rows : ceil_div(rows * stride_, std::int64_t{1} << shift_);
  }

 private:
  static std::int64_t round_up_to_groups(const WeightFormat& format, std::int64_t columns) {
    return format.group == 0 ? 0 : ceil_div(columns, format.group) * format.group;
  }

  int shift_;
  std::int64_t stride_;
  bool whole_rows_;
};

/// Reads the scale and the offset of a group, however they are stored.
class BlockScales {
 public:
  /// Already validated.
  BlockScales(const WeightFormat& format, const StoredMatrix& in);
  /// Plain or nested ones, from the four inputs that follow the codes.
  explicit BlockScales(std::span<const Tensor> in);

  /// Where a group's scale or its code is stored, for prefetching.
  const std::uint8_t* address(std::int64_t group) const {
    return stored_ + group * size_of(dtype_);
  }
  float operator[](std::int64_t group) const {
    if (dtype_ == DType::f32) return reinterpret_cast<const float*>(stored_)[group];
    if (code_ != nullptr) {
      const std::uint64_t block = static_cast<std::uint64_t>(group) / kNestedBlock;
      return code_[stored_[group]] * static_cast<const float*>(nested_)[block] +
             *static_cast<const float*>(nested_offset_);
    }
    return narrow_at(group);
  }
  float offset(std::int64_t group) const;

 private:
  float narrow_at(std::int64_t group) const;
  float upper_level(const void* halves, std::int64_t group) const;

  const std::uint8_t* stored_;
  const std::uint8_t* offsets_;
  const void* nested_;
  const void* nested_offset_;
  const float* code_;
  DType dtype_;
  ScaleStorage scale_storage_;
  OffsetStorage offset_storage_;
  std::int64_t bits_;
  std::int64_t group_;
  /// For `ScaleStorage::fp8`.
  std::int64_t groups_in_row_;
};

namespace ops {

/// The tensors that hold `shape` in a valid format. `floats` is the dtype of plain scales, or of
/// the weights if they have none. Not API, like what follows.
MatrixInputs<std::optional<TensorType>> storage_types(const WeightFormat& format,
                                                      const Shape& shape, DType floats);
/// Rejects a format that is not valid, and tensors that do not hold `shape` in it.
void check_storage(const WeightFormat& format, const Shape& shape, const MatrixInputs<Operand>& in);

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
