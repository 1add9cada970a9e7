#include "stored_matrix.hpp"

#include <algorithm>
#include <anybit/ops/format.hpp>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

namespace anybit::ext::mlx {
namespace {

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
  for (std::size_t code = 0; code < 256; ++code)
    values[code] = fp8_value(static_cast<std::uint8_t>(code));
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

mx::array numbers(int count, const std::function<int(int)>& number) {
  std::vector<int> all(static_cast<std::size_t>(count));
  std::ranges::generate(all, [&, i = 0]() mutable { return number(i++); });
  return mx::array(all.data(), {count});
}

/// For each of `count` places in a run, the field that begins at the run's bit `bit_of(place)`.
mx::array fields_at(const mx::array& runs, int count, int mask,
                    const std::function<int(int)>& bit_of) {
  const mx::array bytes = mx::take(runs, numbers(count, [&](int i) { return bit_of(i) / 8; }), 2);
  return (bytes >> numbers(count, [&](int i) { return bit_of(i) % 8; })) & mx::array(mask);
}

/// Of runs as [rows, runs, bytes], like the next.
mx::array vector_codes(const StoredMatrix& m, const mx::array& runs) {
  const VectorCodes codes(m.bits);
  const int count = codes.count();
  mx::array indices =
      fields_at(runs, count, 255, [&](int i) { return 8 * (codes.sign_bytes + i); });
  for (int bit = 8; bit < codes.index_bits; ++bit) {
    const int first = 8 * (codes.sign_bytes + count) + (bit - 8) * count;
    indices =
        indices | (fields_at(runs, count, 1, [&](int i) { return first + i; }) << mx::array(bit));
  }
  const mx::array entries = mx::flatten(mx::take(view(m.nested_code), indices, 0), 2);
  const mx::array low = fields_at(entries, 64, codes.length == 8 ? 3 : 7, [&](int i) {
    return i / codes.length * 16 + codes.field_bit(i % codes.length);
  });
  return low | (fields_at(runs, 64, 1, [&](int i) { return codes.sign_bit(i); }) << mx::array(3));
}

mx::array ternary_codes(const mx::array& runs) {
  const mx::array bytes =
      fields_at(runs, 60, 255, [](int i) { return 8 * TernaryCodes::byte_of(i); });
  const mx::array powers =
      numbers(60, [](int i) { return static_cast<int>(std::pow(3, TernaryCodes::place_of(i))); });
  const mx::array digits = (((bytes * powers) & mx::array(255)) * 3) >> mx::array(8);
  return mx::concatenate({digits, fields_at(runs, 4, 3, [](int i) { return 96 + 2 * i; })}, 2);
}

/// What the codes stand for before they are scaled, as f32[rows, width].
mx::array levels_of(const StoredMatrix& m, const Rows& rows) {
  if (m.family == "lookup") return lookup_levels(m, rows);
  if (m.family == "affine") return affine_levels(m, rows);
  const mx::array codes = m.stored(m.codes, rows);
  if (m.family == "vectors" || m.family == "ternary") {
    const mx::array runs = mx::unflatten(codes, 1, {-1, narrow(m.bits)});
    const mx::array own = m.family == "vectors" ? vector_codes(m, runs) : ternary_codes(runs);
    return mx::take(mx::array(m.codebook, {16}), mx::flatten(own, 1));
  }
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
  if (scale_storage == "fp8") return fp8_levels(own) * stored(nested_scales, rows);
  if (scale_storage == "nibbles") {
    const mx::array both = mx::stack({own & byte_of(15), own >> byte_of(4)}, 2);
    return (2 * in_f32(mx::flatten(both, 1)) + 1) * upper_level(*this, nested_scales, rows);
  }
  if (scale_storage == "nested") {
    const mx::array blocks =
        mx::floor_divide(group_numbers(*this, rows), mx::array(narrow(kNestedBlock)));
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
