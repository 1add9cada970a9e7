#include "gpu/matrix.hpp"

#include <bit>

namespace anybit::ext::gpu {
namespace {

/// `group` is 0 for a whole row.
Format format_of(Family family, std::int64_t bits, std::int64_t group, std::int64_t rows,
                 std::int64_t columns) {
  constexpr std::int64_t kPlaneRun = 64;
  const auto padded = [&](std::int64_t unit) { return ceil_div(columns, unit) * unit; };
  const std::uint64_t length = group != 0 ? static_cast<std::uint64_t>(group)
                                          : std::bit_ceil(static_cast<std::uint64_t>(columns));
  const auto low_bits = static_cast<std::int32_t>(std::bit_floor(static_cast<std::uint64_t>(bits)));
  return {.rows = rows,
          .columns = columns,
          .row_bytes = padded(family == Family::affine ? kPlaneRun : 1) * bits / 8,
          .group_stride = padded(family == Family::lookup ? 1 : static_cast<std::int64_t>(length)),
          .group_shift = std::countr_zero(length),
          .family = family,
          .low_bits = low_bits,
          .high_bits = static_cast<std::int32_t>(bits) - low_bits,
          .per_unit = 1};
}

}  // namespace

Matrix dense_matrix(const Tensor& weights) {
  const int bits = weights.dtype == ANYBIT_PLUGIN_F32 ? 32 : 16;
  return {.codes = weights,
          .format = format_of(Family::floats, bits, 0, rows(weights), columns(weights))};
}

Matrix four_bit_matrix(Node n) {
  const bool expands = n.op() == "dequantize_4bit";
  const std::int64_t* shape = n.attribute("shape").integers;
  Matrix matrix{n.in("packed"), n.in("absmax"), n.in("nested_absmax"), n.in("nested_code"),
                n.in("nested_offset")};
  matrix.format = format_of(Family::lookup, 4, n.integer("blocksize"), expands ? 1 : shape[0],
                            expands ? size(n.out()) : shape[1]);
  matrix.format.scale_storage = given(matrix.nested_scales) ? Scales::nested : Scales::plain;
  std::copy_n(n.attribute("codebook").reals, matrix.codebook.size(), matrix.codebook.begin());
  return matrix;
}

Matrix eight_bit_matrix(Node n) {
  Matrix matrix{n.in("codes"), n.in("absmax")};
  matrix.format = format_of(Family::bytes, 8, matrix.scales.rank == 2 ? 64 : 0, rows(matrix.codes),
                            columns(matrix.codes));
  matrix.format.per_unit = 1.0F / 127;
  return matrix;
}

Matrix stored_matrix(Node n, const std::string& prefix) {
  const auto in = [&](const char* name) { return n.in((prefix + name).c_str()); };
  const auto attribute = [&](const char* name) { return n.attribute((prefix + name).c_str()); };
  const auto family =
      choice<Family>(attribute("family").text, {"floats", "lookup", "bytes", "affine", "fp8"});
  if (family == Family::floats) return dense_matrix(in("codes"));

  Matrix matrix{in("codes"),       in("scales"),        in("nested_scales"),
                in("nested_code"), in("nested_offset"), in("offsets")};
  const std::int64_t* shape = attribute("shape").integers;
  Format& format = matrix.format =
      format_of(family, attribute("bits").integer, attribute("group").integer, shape[0], shape[1]);
  format.scale_storage =
      choice<Scales>(attribute("scale_storage").text, {"plain", "nested", "powers", "two_level"});
  format.offset_storage =
      choice<Offsets>(attribute("offset_storage").text,
                      {"none", "middle", "zero_points", "plain", "two_level", "shared"});
  format.per_unit = static_cast<float>(1 / attribute("unit").real);
  std::copy_n(attribute("codebook").reals, matrix.codebook.size(), matrix.codebook.begin());
  return matrix;
}

}  // namespace anybit::ext::gpu
