#include "stored_matrix.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

namespace anybit::ext::mlx {
namespace {

constexpr int kNestedBlock = 256;
constexpr int kTwoLevelSpan = 256;

/// Numbers the segments of the whole matrix row by row, and gives those of these rows.
mx::array segment_numbers(const StoredMatrix& m, const Rows& rows) {
  const mx::array numbers =
      rows.ids ? *rows.ids + narrow(rows.first) : mx::arange(narrow(rows.first), narrow(rows.last));
  const int count = narrow(m.segments_per_row());
  return mx::expand_dims(numbers, 1) * count + mx::arange(count);
}

bool groups_cross_rows(const StoredMatrix& m) {
  return m.family == "lookup" && m.width % m.group != 0;
}

mx::array group_numbers(const StoredMatrix& m, const Rows& rows) {
  mx::array segments = segment_numbers(m, rows);
  if (!groups_cross_rows(m)) return segments;
  return mx::floor_divide(segments, mx::array(narrow(m.group / m.segment_size())));
}

/// For each group, the f16 that it shares with its neighbours in a two-level format.
mx::array upper_level(const StoredMatrix& m, const Tensor& halves, const Rows& rows) {
  return mx::repeat(in_f32(m.stored(halves, rows)), narrow(kTwoLevelSpan / m.group), 1);
}

mx::array lookup_levels(const StoredMatrix& m, const Rows& rows) {
  std::array<float, 512> values{};
  for (std::size_t byte = 0; byte < 256; ++byte) {
    values[2 * byte] = m.codebook[byte >> 4];
    values[2 * byte + 1] = m.codebook[byte & 15];
  }
  const mx::array pairs(values.data(), {512});
  if (m.width % 2 == 0) {
    // A byte's two values are taken as one element, so there are half as many to gather.
    return mx::view(mx::take(mx::view(pairs, mx::complex64), m.stored(m.codes, rows)), mx::float32);
  }
  // Every other row begins in the middle of a byte, and each weight is a segment.
  const mx::array places = segment_numbers(m, rows);
  const mx::array one(1);
  return mx::take(pairs, mx::take(view(m.codes), places >> one) * 2 + (places & one));
}

mx::array fp8_levels(const mx::array& codes) {
  // MLX's own conversion is for a format with NaNs, and here every code is a number.
  std::array<float, 256> values{};
  for (std::size_t code = 0; code < 128; ++code) {
    const auto exponent = static_cast<int>(code >> 3);
    const auto mantissa = static_cast<float>((code & 7) + (exponent == 0 ? 0 : 8));
    values[code] = std::ldexp(mantissa, std::max(exponent, 1) - 10);
    values[code + 128] = -values[code];
  }
  return mx::take(mx::array(values.data(), {256}), codes);
}

mx::array byte_of(int value) { return mx::array(value, mx::uint8); }

/// The 64 fields of the plane that begins at byte `first` of each run; see `CodePlanes`.
mx::array plane_fields(const mx::array& runs, int first, int bits) {
  const mx::array words = mx::unflatten(range(runs, 2, first, first + 8 * bits), 2, {-1, 1, 4});
  const mx::array shifts = mx::expand_dims(mx::arange(0, 8, bits, mx::uint8), 1);
  return mx::flatten((words >> shifts) & byte_of((1 << bits) - 1), 1);
}

mx::array affine_levels(const StoredMatrix& m, const Rows& rows) {
  const int bits = narrow(m.bits);
  const auto low = static_cast<int>(std::bit_floor(static_cast<unsigned>(bits)));
  const mx::array runs = mx::unflatten(m.stored(m.codes, rows), 1, {-1, 8 * bits});
  mx::array codes = plane_fields(runs, 0, low);
  if (low < bits) codes = codes | (plane_fields(runs, 8 * low, bits - low) << byte_of(low));
  return in_f32(range(codes, 1, 0, m.width));
}

/// What the codes stand for before they are scaled, as f32[rows, width].
mx::array levels_of(const StoredMatrix& m, const Rows& rows) {
  if (m.family == "lookup") return lookup_levels(m, rows);
  if (m.family == "affine") return affine_levels(m, rows);
  const mx::array codes = m.stored(m.codes, rows);
  return m.family == "fp8" ? fp8_levels(codes) : in_f32(codes);
}

}  // namespace

StoredMatrix StoredMatrix::of(Node n) {
  const std::int64_t* shape = n.attribute("shape").integers;
  return {.height = shape[0],
          .width = shape[1],
          .family = n.text("family"),
          .scale_storage = n.text("scale_storage"),
          .offset_storage = n.text("offset_storage"),
          .bits = n.integer("bits"),
          .group = n.integer("group") != 0 && n.text("family") != "floats" ? n.integer("group")
                                                                           : shape[1],
          .unit = static_cast<float>(n.real("unit")),
          .codebook = n.attribute("codebook").reals,
          .codes = n.in("codes"),
          .scales = n.in("scales"),
          .nested_scales = n.in("nested_scales"),
          .nested_code = n.in("nested_code"),
          .nested_offset = n.in("nested_offset"),
          .offsets = n.in("offsets")};
}

StoredMatrix StoredMatrix::of_4bit(Node n) {
  const std::int64_t width = std::gcd(size(n.out()), n.integer("blocksize"));
  return {.height = size(n.out()) / width,
          .width = width,
          .family = "lookup",
          .scale_storage = given(n.in("nested_absmax")) ? "nested" : "plain",
          .offset_storage = "none",
          .bits = 4,
          .group = n.integer("blocksize"),
          .unit = 1,
          .codebook = n.attribute("codebook").reals,
          .codes = n.in("packed"),
          .scales = n.in("absmax"),
          .nested_scales = n.in("nested_absmax"),
          .nested_code = n.in("nested_code"),
          .nested_offset = n.in("nested_offset"),
          .offsets = {}};
}

std::int64_t StoredMatrix::rows_at_a_time() const {
  return std::max<std::int64_t>(kWeightsAtATime / width, 1);
}

std::int64_t StoredMatrix::segment_size() const {
  return family == "lookup" ? std::gcd(group, width) : std::min(group, width);
}

mx::array StoredMatrix::stored(const Tensor& tensor, const Rows& rows) const {
  Tensor by_rows = tensor;
  by_rows.rank = 2;
  by_rows.shape[0] = height;
  by_rows.shape[1] = size(tensor) / height;
  const mx::array all = view(part(by_rows, rows.first, rows.last));
  return rows.ids ? mx::take(all, *rows.ids, 0) : all;
}

mx::array StoredMatrix::scales_of(const Rows& rows) const {
  const mx::array own = groups_cross_rows(*this)
                            ? mx::take(view(scales), group_numbers(*this, rows))
                            : stored(scales, rows);
  if (scale_storage == "plain") return in_f32(own);
  if (scale_storage == "powers")
    return mx::view(mx::astype(own, mx::int32) << mx::array(23), mx::float32);
  if (scale_storage == "nested") {
    const mx::array blocks = mx::floor_divide(group_numbers(*this, rows), mx::array(kNestedBlock));
    return mx::take(view(nested_code), own) * mx::take(view(nested_scales), blocks) +
           mx::flatten(view(nested_offset));
  }
  const mx::array factors = offset_storage == "shared" ? own & mx::array(15, mx::int8) : own;
  return in_f32(factors) * upper_level(*this, nested_scales, rows);
}

mx::array StoredMatrix::offsets_of(const Rows& rows, const mx::array& their_scales) const {
  if (offset_storage == "middle") return their_scales * static_cast<float>(-(1 << (bits - 1)));
  mx::array own =
      in_f32(offset_storage == "shared" ? mx::view(stored(scales, rows), mx::uint8) >> byte_of(4)
                                        : stored(offsets, rows));
  if (offset_storage == "plain") return own;
  return -own *
         (offset_storage == "zero_points" ? their_scales : upper_level(*this, nested_offset, rows));
}

mx::array StoredMatrix::expand(const Rows& rows) const {
  mx::array levels = levels_of(*this, rows);
  if (family == "floats") return levels;
  const mx::array factors = scales_of(rows);
  mx::array weights = in_runs(levels, narrow(segment_size())) * mx::expand_dims(factors, 2);
  if (family == "affine") weights = weights + mx::expand_dims(offsets_of(rows, factors), 2);
  if (unit != 1) weights = weights / unit;
  return range(mx::flatten(weights, 1), 1, 0, width);
}

}  // namespace anybit::ext::mlx
