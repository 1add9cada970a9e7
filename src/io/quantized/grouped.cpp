#include "io/quantized/grouped.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/text.hpp"

namespace anybit::io {
namespace {

/// The power of two at which these groups take the fewest bytes. The last one needs no padding.
std::int64_t cheapest_group(const std::vector<std::int64_t>& lengths, std::int64_t bits) {
  constexpr std::int64_t kBitsPerGroup = 24;
  const auto cost = [&](std::int64_t group) {
    std::int64_t pieces = 0;
    for (const std::int64_t length : lengths) pieces += ceil_div(length, group);
    return pieces * (group * bits + kBitsPerGroup) - (-lengths.back() & (group - 1)) * bits;
  };
  return std::ranges::min({16, 32, 64, 128, 256, 512, 1024, 2048, 4096}, {}, cost);
}

/// out[i] = elements[places[i]], of `size` bytes each; zero for -1.
void gather_elements(const std::uint8_t* elements, std::int64_t size,
                     const std::vector<std::int32_t>& places, std::uint8_t* out) {
  const auto gather = [&]<class T>(T) {
    for (const std::int32_t place : places) {
      const T element =
          place < 0 ? T{} : load_unaligned<T>(elements + place * std::int64_t{sizeof(T)});
      std::memcpy(std::exchange(out, out + sizeof(T)), &element, sizeof(T));
    }
  };
  size == 1   ? gather(std::uint8_t{})
  : size == 2 ? gather(std::uint16_t{})
              : gather(std::uint32_t{});
}

struct Regrouping {
  /// For each new column, the old one or -1; empty if nothing moves. For each new group, the old
  /// one.
  std::vector<std::int32_t> columns;
  std::vector<std::int32_t> groups;
};

MatrixInputs<Tensor> read_regrouped(const QuantizedLayer& layer, const GroupedLayer& stored,
                                    std::int64_t first, std::int64_t columns,
                                    const Regrouping& from) {
  const WeightFormat& format = layer.format;
  const std::int64_t scale_size =
      format.scale_storage == ScaleStorage::plain ? size_of(layer.floats) : 1;
  const std::int64_t offset_size = format.offset_storage == OffsetStorage::plain ? scale_size : 1;
  return rearrange(layer, [&](std::int64_t row, std::span<const RowOut> rows) {
    const auto codes = std::make_unique_for_overwrite<std::uint8_t[]>(
        rows.size() * static_cast<std::size_t>(columns));  // NOLINT(modernize-avoid-c-arrays)
    std::vector<std::uint8_t> table(static_cast<std::size_t>(stored.groups * scale_size));
    row += first;
    stored.codes(row, std::ssize(rows), codes.get());
    const std::uint8_t* next = codes.get();
    for (const RowOut& out : rows) {
      if (from.columns.empty()) std::copy_n(next, columns, out.codes);
      gather_elements(next, 1, from.columns, out.codes);
      stored.scales(row, table.data());
      // All ones are a NaN, or infinite, in every type of scale.
      if (format.family == Family::fp8 && has_nan_code(next, columns))
        std::ranges::fill(table, 0xFF);
      gather_elements(table.data(), scale_size, from.groups, out.scales);
      if (stored.row_factors) {
        const float factor =
            has_nan_code(table.data(), stored.groups) ? NAN : stored.row_factors(row);
        std::memcpy(out.nested_scales, &factor, sizeof(factor));
      }
      if (stored.offsets) {
        stored.offsets(row, table.data());
        gather_elements(table.data(), offset_size, from.groups, out.offsets);
      }
      next += columns;
      ++row;
    }
  });
}

}  // namespace

QuantizedLayer with_regular_groups(GroupedLayer layer, const Shape& shape) {
  std::vector<std::vector<std::int32_t>> members(static_cast<std::size_t>(layer.groups));
  for (std::size_t column = 0; column < layer.group_of.size(); ++column)
    members[static_cast<std::size_t>(layer.group_of[column])].push_back(
        static_cast<std::int32_t>(column));
  layer.group_of = std::vector<std::int32_t>();
  std::vector<std::int64_t> lengths(members.size());
  std::ranges::transform(members, lengths.begin(), std::ranges::ssize);
  if (!layer.row_factors) layer.format.group = cheapest_group(lengths, layer.format.bits);
  const std::int64_t group = layer.format.group;

  Regrouping from;
  for (std::size_t old = 0; old < members.size(); ++old) {
    if (members[old].empty()) continue;
    from.columns.resize(from.groups.size() * static_cast<std::size_t>(group), -1);
    from.columns.insert(from.columns.end(), members[old].begin(), members[old].end());
    from.groups.resize(static_cast<std::size_t>(ceil_div(std::ssize(from.columns), group)),
                       static_cast<std::int32_t>(old));
  }
  QuantizedLayer result{
      layer.name, layer.format, {shape[0], std::ssize(from.columns)}, layer.floats};
  if (result.shape == shape && std::ranges::is_sorted(from.columns)) {
    from.columns = std::vector<std::int32_t>();
  } else {
    result.inputs = Tensor::from(from.columns);
  }
  result.read_with([stored = std::move(layer), columns = shape[1], from = std::move(from)](
                       const QuantizedLayer& part, std::int64_t first) {
    return read_regrouped(part, stored, first, columns, from);
  });
  return result;
}

StoredTensor LayerTensors::get(const char* suffix, std::initializer_list<std::string_view> dtypes,
                               const std::optional<Shape>& shape) const {
  const TensorFile::Entry& entry = checkpoint_.entry(name_ + suffix);
  const auto* dtype = std::ranges::find_if(
      dtypes, [&](std::string_view name) { return equal_ignoring_case(name, entry.dtype_name); });
  if (dtype == dtypes.end())
    reject(suffix, concat(dtypes.size() > 1 ? "one of " : "", join(dtypes)));
  Shape flat = entry.shape;
  if (flat.rank() == 3)
    flat = {flat.rows(), flat.columns()};  // MLX stacks the matrices of experts.
  if (flat.rank() == 4 && flat[1] == 1 && flat[3] == 1)
    flat = {flat[0], flat[2]};  // ModelOpt's blocks.
  if (shape && flat != *shape) reject(suffix, concat("of shape ", *shape));
  const Tensor bytes = checkpoint_.bytes(name_ + suffix);
  const std::int64_t size = entry.dtype ? size_of(*entry.dtype) : *dtype == "U32" ? 4 : 1;
  if (bytes.size() != entry.shape.size() * size || bytes.size() == 0 || flat.rank() > 2)
    reject(suffix, concat("a matrix whose elements fill its ", bytes.size(), " bytes"));
  return {std::string(*dtype), entry.dtype, flat, bytes};
}

void LayerTensors::reject(const char* suffix, const std::string& needs) const {
  const TensorFile::Entry& entry = checkpoint_.entry(name_ + suffix);
  throw FormatError(concat(checkpoint_.path().string(), ": tensor ", name_, suffix, " is ",
                           entry.dtype_name, entry.shape, ", but for weights of ", shape_,
                           " it must be ", needs));
}

int LayerTensors::bits_for(const char* suffix, std::int64_t words,
                           std::initializer_list<int> choices) const {
  const auto fits = [&](int bits) { return ceil_div(columns() * bits, 32) == words; };
  if (std::ranges::count_if(choices, fits) != 1)
    reject(suffix, "codes of one of these numbers of bits: " + join(choices));
  return *std::ranges::find_if(choices, fits);
}

std::int64_t LayerTensors::group_length(const char* suffix, std::int64_t length, std::int64_t count,
                                        const std::vector<std::int64_t>& stated) const {
  if (count == 1 || count == length) return length / count;
  std::set<std::int64_t> fitting;
  for (const std::int64_t size : stated) {
    if (size > 0 && ceil_div(length, size) == count) fitting.insert(size);
  }
  if (fitting.size() == 1) return *fitting.begin();
  if (!fitting.empty() || length % count != 0)
    reject(suffix, "of a shape that fits just one size of group in the config");
  return length / count;
}

std::vector<std::int32_t> LayerTensors::groups_of_columns(
    const char* index, const char* scales, std::int64_t count,
    const std::vector<std::int64_t>& stated) const {
  std::vector<std::int32_t> groups(static_cast<std::size_t>(columns()));
  if (has(index)) {
    const StoredTensor stored = get(index, {"I32", "I64"}, Shape{columns()});
    std::int64_t column = 0;
    for (std::int32_t& group : groups) {
      const std::int64_t value = stored.dtype == "I32" ? stored.at<std::int32_t>(column++)
                                                       : stored.at<std::int64_t>(column++);
      if (value < 0 || value >= count)
        reject(index, concat("numbers from 0 to ", count - 1, ", not ", value));
      group = static_cast<std::int32_t>(value);
    }
    return groups;
  }
  const auto length = static_cast<std::int32_t>(group_length(scales, columns(), count, stated));
  std::ranges::generate(groups, [&, column = 0]() mutable { return column++ / length; });
  return groups;
}

ReadGroups table_reader(const StoredTensor& table, const TableLayout& layout) {
  std::vector<std::int32_t> places(static_cast<std::size_t>(layout.groups));
  if (table.shape.size() > INT32_MAX) throw Unsupported("a table of scales has over 2^31 elements");
  for (std::size_t i = 0; i < places.size(); ++i)
    places[i] = static_cast<std::int32_t>(static_cast<std::int64_t>(i) * layout.group_stride);
  return [bytes = table.bytes, size = table.bytes.size() / table.shape.size(), layout, places](
             std::int64_t row, std::uint8_t* out) {
    gather_elements(bytes_in(bytes) + row / layout.rows_each * layout.row_stride * size, size,
                    places, out);
  };
}

}  // namespace anybit::io
