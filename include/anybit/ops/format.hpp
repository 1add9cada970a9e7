// How a matrix of weights is stored, as data. Kernels are written for each family, so a new format
// of a known family needs none.
#pragma once

#include <bit>

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// What a code stands for.
enum class Family : std::uint8_t {
  /// The weight itself, in any floating-point dtype. There are no scales.
  floats,
  /// codebook[code] · scale / unit. The matrix is flattened. Two codes share a byte, the earlier
  /// one in the high nibble, and groups pay no heed to rows.
  lookup,
  /// code · scale / unit, for an i8 code. Each row has groups of its own; its last may be short.
  bytes,
};
constexpr std::array<std::string_view, 3> names_of(Family /*any*/) {
  return {"floats", "lookup", "bytes"};
}

enum class ScaleStorage : std::uint8_t {
  plain,   ///< In any floating-point dtype.
  nested,  ///< u8, for nested_code[u8] · nested_scales + nested_offset: double quantization.
};
constexpr std::array<std::string_view, 2> names_of(ScaleStorage /*any*/) {
  return {"plain", "nested"};
}

/// So many nested scales share one of `nested_scales`.
inline constexpr std::int64_t kNestedBlock = 256;

struct WeightFormat {
  Family family = Family::floats;
  /// Of a code: 4 for `lookup`, and 8 for `bytes`. It is 0 for `floats`.
  std::int64_t bits = 0;
  /// How many neighbours in a row share a scale: a power of two up to 4096, from 32 for `lookup`
  /// and from 16 for `bytes`. For those it may also be 0, a whole row.
  std::int64_t group = 0;
  ScaleStorage scale_storage = ScaleStorage::plain;
  float unit = 1;
  std::array<float, 16> codebook{};
  ANYBIT_ATTRIBUTES(family, bits, group, scale_storage, unit, codebook);

  bool operator==(const WeightFormat& other) const = default;
};

/// The tensors that hold one matrix, or their types or positions.
template <class T>
struct MatrixInputs {
  T codes, scales, nested_scales, nested_code, nested_offset;
};
using StoredMatrix = MatrixInputs<const Tensor&>;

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

/// Reads the scale of a group, however it is stored.
class BlockScales {
 public:
  /// Already validated.
  explicit BlockScales(const StoredMatrix& in);
  /// The same from the four inputs that follow the codes.
  explicit BlockScales(std::span<const Tensor> in);

  /// Where a group's scale or its code is stored, for prefetching.
  const std::uint8_t* address(std::int64_t group) const {
    return stored_ + group * size_of(dtype_);
  }
  float operator[](std::int64_t group) const {
    if (dtype_ == DType::f32) return reinterpret_cast<const float*>(stored_)[group];
    if (dtype_ == DType::u8) {
      const std::uint64_t block = static_cast<std::uint64_t>(group) / kNestedBlock;
      return code_[stored_[group]] * nested_[block] + offset_;
    }
    return half_at(group);
  }

 private:
  float half_at(std::int64_t group) const;

  const std::uint8_t* stored_;
  DType dtype_;
  const float* nested_ = nullptr;
  const float* code_ = nullptr;
  float offset_ = 0;
};

namespace ops {

/// Rejects a format that is not valid, and tensors that do not hold `shape` in it. Not API.
void check_storage(const WeightFormat& format, const Shape& shape, const MatrixInputs<Operand>& in);

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
