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
  const bool of_eight = family == Family::vectors || family == Family::ternary;
  return {
      .rows = rows,
      .columns = columns,
      .row_bytes = padded(family == Family::affine ? kPlaneRun : 1) * bits / (of_eight ? 64 : 8),
      .group_stride = padded(family == Family::lookup ? 1 : static_cast<std::int64_t>(length)),
      .group_shift = std::countr_zero(length),
      .family = static_cast<std::int32_t>(family),
      .low_bits = low_bits,
      .high_bits = static_cast<std::int32_t>(bits) - low_bits,
      .per_unit = 1};
}

template <class Enum>
std::int32_t value_named(std::string_view name) {
  const auto names = names_of(Enum{});
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) throw std::runtime_error("unknown choice " + std::string(name));
  return static_cast<std::int32_t>(found - names.begin());
}

}  // namespace

Matrix& Matrix::at(Node node, std::size_t first) {
  for (Tensor* own : {&codes, &scales, &nested_scales, &nested_code, &nested_offset, &offsets})
    *own = node.raw().inputs[first++];
  return *this;
}

Matrix dense_matrix(const Tensor& weights) {
  const int bits = weights.dtype == ANYBIT_PLUGIN_F32 ? 32 : 16;
  return {.codes = weights,
          .format = format_of(Family::floats, bits, 0, rows(weights), columns(weights))};
}

Matrix four_bit_matrix(Node n) {
  Matrix matrix{n.in("packed"), n.in("absmax"), n.in("nested_absmax"), n.in("nested_code"),
                n.in("nested_offset")};
  matrix.format = format_of(Family::lookup, 4, n.integer("blocksize"), 1, size(n.out()));
  matrix.format.scale_storage =
      value_named<ScaleStorage>(given(matrix.nested_scales) ? "nested" : "plain");
  std::copy_n(n.attribute("codebook").reals, matrix.codebook.size(), matrix.codebook.begin());
  return matrix;
}

Matrix stored_matrix(Node n, const std::string& prefix) {
  const auto in = [&](const char* name) { return n.in((prefix + name).c_str()); };
  const auto attribute = [&](const char* name) { return n.attribute((prefix + name).c_str()); };
  const auto family = static_cast<Family>(value_named<Family>(attribute("family").text));
  if (family == Family::floats) return dense_matrix(in("codes"));

  Matrix matrix{in("codes"),       in("scales"),        in("nested_scales"),
                in("nested_code"), in("nested_offset"), in("offsets")};
  const std::int64_t* shape = attribute("shape").integers;
  Format& format = matrix.format =
      format_of(family, attribute("bits").integer, attribute("group").integer, shape[0], shape[1]);
  format.scale_storage = value_named<ScaleStorage>(attribute("scale_storage").text);
  format.offset_storage = value_named<OffsetStorage>(attribute("offset_storage").text);
  format.per_unit = static_cast<float>(1 / attribute("unit").real);
  std::copy_n(attribute("codebook").reals, matrix.codebook.size(), matrix.codebook.begin());
  return matrix;
}

}  // namespace anybit::ext::gpu
