// A matrix of weights in any of the formats of anybit/ops/format.hpp.
#pragma once

#include <optional>

#include "arrays.hpp"

namespace anybit::ext::mlx {

/// So many weights are expanded to floats at a time.
constexpr std::int64_t kWeightsAtATime = std::int64_t{1} << 22;

/// Rows [first, last) of a matrix.
struct Rows {
  std::int64_t first, last;
  /// If set, only the rows that these i32 name, counted from `first`.
  std::optional<mx::array> ids = std::nullopt;
};

/// Its functions read only what the given rows need. So their cost does not depend on the height of
/// the matrix, which may hold more weights than one dimension of an MLX array can.
struct StoredMatrix {
  /// The matrix of a product or of `quantized_embedding`.
  static StoredMatrix of(Node n);
  /// The tensor of `dequantize_4bit`, cut into rows that are no longer than a block.
  static StoredMatrix of_4bit(Node n);

  /// The weights, as f32[rows, width].
  mx::array expand(const Rows& rows) const;
  /// How many rows hold kWeightsAtATime weights, but at least one.
  std::int64_t rows_at_a_time() const;

  /// A *segment* is a part of a row whose weights share a scale. It is a group, unless the groups
  /// of a `lookup` matrix run across its rows. A row's last segment may be short.
  std::int64_t segment_size() const;
  std::int64_t segments_per_row() const { return ceil_div(width, segment_size()); }
  /// Both give f32[rows, segments].
  mx::array scales_of(const Rows& rows) const;
  mx::array offsets_of(const Rows& rows, const mx::array& their_scales) const;

  /// The given rows of `codes`, `scales` or the like, as they are stored.
  mx::array stored(const Tensor& tensor, const Rows& rows) const;

  std::int64_t height, width;
  std::string_view family, scale_storage, offset_storage;
  std::int64_t bits, group;
  float unit;
  const float* codebook;
  Tensor codes, scales, nested_scales, nested_code, nested_offset, offsets;
};

}  // namespace anybit::ext::mlx
