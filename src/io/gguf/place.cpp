#include "io/gguf/place.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"
#include "core/text.hpp"
#include "io/gguf/blocks.hpp"

namespace anybit::io {
namespace {

bool has_row_factors(const WeightFormat& format) {
  return format.family == Family::fp8 || format.scale_storage == ScaleStorage::fp8;
}

/// One for each matrix of the tensor. Only the types with room for it may have another than 1.
std::vector<float> read_factors(const GgufPlace& place, const GgufType& type) {
  if (!place.factors) return {1};
  const Tensor stored = place.factors->floats();
  const Shape& shape = place.file->entries().at(place.name).shape;
  const std::string what = concat(place.file->source(), ": tensor ", place.factors->name);
  if (stored.size() != (shape.rank() == 3 ? shape[0] : 1))
    throw FormatError(concat(what, " must have one number for each matrix of ", place.name));
  std::vector<float> factors;
  factors.reserve(static_cast<std::size_t>(stored.size()));
  for (std::int64_t i = 0; i < stored.size(); ++i)
    factors.push_back(static_cast<float>(load(stored, i)));
  if (!has_row_factors(type.format) && std::ranges::count(factors, 1) != stored.size()) {
    throw Unsupported(concat(what, " scales a matrix of type ", type.name,
                             ", but only NVFP4 and F8_E4M3 may have such a factor"));
  }
  return factors;
}

MatrixInputs<Tensor> read_rows(const GgufPlace& place, const GgufType& type,
                               const QuantizedLayer& layer, const RowOrder& stored_row) {
  const std::vector<float> factors = read_factors(place, type);
  const Tensor stored = place.file->bytes(place.name);
  const std::int64_t row_bytes = layer.shape[1] / type.weights * type.bytes;
  const std::int64_t rows_each = stored.size() / row_bytes / std::ssize(factors);
  const auto read_row = [&](std::int64_t row, const RowOut& out) {
    const std::uint8_t* from = bytes_in(stored) + row * row_bytes;
    if (type.read != nullptr) {
      type.read(from, from + row_bytes, out);
    } else {
      std::copy_n(from, row_bytes, out.codes);
    }
    if (!has_row_factors(type.format)) return;
    const bool is_fp8 = type.format.family == Family::fp8;
    const float factor = is_fp8 && has_nan_code(from, row_bytes)
                             ? NAN
                             : factors[static_cast<std::size_t>(row / rows_each)];
    std::memcpy(is_fp8 ? out.scales : out.nested_scales, &factor, sizeof(factor));
  };
  MatrixInputs<Tensor> matrix =
      rearrange(layer, [&](std::int64_t row, std::span<const RowOut> rows) {
        for (const RowOut& out : rows) read_row(stored_row(row++), out);
      });
  std::ranges::copy(std::as_bytes(type.grid), matrix.nested_code.raw());
  return matrix;
}

}  // namespace

void GgufPlace::reorder(RowOrder order) {
  stored_row = [inner = std::move(order), outer = stored_row](std::int64_t row) {
    return outer ? outer(inner(row)) : inner(row);
  };
}

GgufPlace GgufPlace::part(std::int64_t first, std::int64_t count) const {
  GgufPlace some = *this;
  some.shape = shape.with(0, count);
  some.reorder([first](std::int64_t row) { return first + row; });
  return some;
}

QuantizedLayer GgufPlace::matrix() const {
  const Shape flat{shape[0], shape.product(1, shape.rank())};
  QuantizedLayer layer = rows(flat, stored_row ? stored_row : RowOrder(std::identity()));
  layer.inputs = inputs;
  if (layer.format.family == Family::floats && !stored_row && !factors)
    layer.read = [flat, *this] { return MatrixInputs<Tensor>{file->tensor(name).reshape(flat)}; };
  return layer;
}

QuantizedLayer GgufPlace::rows(const Shape& rows_shape, RowOrder order) const {
  const std::string& type_name = file->entries().at(name).dtype_name;
  const GgufType& type = gguf_type(type_name);
  QuantizedLayer layer{type_name, type.format, rows_shape, type.floats};
  layer.read_with(
      [*this, &type, order = std::move(order)](const QuantizedLayer& part, std::int64_t first) {
        return read_rows(*this, type, part, [&](std::int64_t row) { return order(first + row); });
      });
  return layer;
}

Tensor GgufPlace::floats() const {
  Tensor stored = (stored_row ? matrix().read().codes : file->tensor(name)).reshape(shape);
  if (restore == nullptr) return stored;
  const Tensor restored = Tensor::empty(DType::f32, shape);
  for (std::int64_t i = 0; i < stored.size(); ++i) store(restored, i, restore(load(stored, i)));
  return restored;
}

void for_each_tensor(GgufPlaces& tensors, std::string_view end,
                     FunctionRef<void(GgufPlace&)> change) {
  for (auto& [name, place] : tensors) {
    if (name.ends_with(end)) change(place);
  }
}

}  // namespace anybit::io
