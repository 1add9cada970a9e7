#include "io/gguf/model.hpp"

#include <algorithm>

#include "core/elements.hpp"
#include "core/text.hpp"
#include "io/gguf/architectures.hpp"
#include "io/gguf/blocks.hpp"

namespace anybit::io {
namespace {

/// Part by part, between the dots, unless a name with a dot says what its whole end becomes.
std::string renamed(std::string_view name, const GgufArchitecture& architecture) {
  std::string result;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    if (const auto whole = architecture.our_name(name)) return result.append(*whole);
    result.append(architecture.our_name(name.substr(0, dot)).value_or(name.substr(0, dot)));
    result.append(".");
    name.remove_prefix(dot + 1);
  }
  return result.append(architecture.our_name(name).value_or(name));
}

}  // namespace

void check_gguf_architecture(const std::string& architecture, const std::string& source) {
  find_gguf_architecture(architecture, source);
}

GgufModel::GgufModel(const std::filesystem::path& path) {
  const std::vector<std::shared_ptr<const GgufFile>> parts = open_gguf_parts(path);
  first_ = parts.front();
  const Json& metadata = first_->metadata();
  if (const Json kind = metadata["general.type"]; kind.string("model") == "adapter")
    throw Unsupported(concat(kind.describe(), ", but adapters load only as PEFT saves them"));
  metadata["prism.hadamard.version"].refuse_if_set();  // Its weights are for rotated inputs.
  const GgufArchitecture& architecture =
      find_gguf_architecture(metadata["general.architecture"].string(), first_->source());
  for (const auto& part : parts) {
    for (const auto& entry : part->entries()) {
      if (!tensors_
               .emplace(renamed(entry.first, architecture),
                        Place{part, entry.first, entry.second.shape})
               .second)
        throw FormatError(concat(part->source(), ": tensor ", entry.first, " is there twice"));
    }
  }
  config_ = Json::parse(bytes_of(write_config(architecture, *first_, tensors_)), first_->source());
}

QuantizedLayer GgufModel::layer(const std::string& name) const {
  const Place& place = tensors_.at(name);
  const Shape shape{place.shape[0], place.shape.product(1, place.shape.rank())};
  QuantizedLayer layer =
      rows(name, shape, place.stored_row ? place.stored_row : RowOrder(std::identity()));
  layer.inputs = place.inputs;
  if (layer.format.family == Family::floats && !place.stored_row)
    layer.read = [=] {
      return MatrixInputs<Tensor>{place.file->tensor(place.name).reshape(shape)};
    };
  return layer;
}

QuantizedLayer GgufModel::rows(const std::string& name, const Shape& shape,
                               RowOrder stored_row) const {
  const Place& place = tensors_.at(name);
  const std::string& type_name = place.file->entries().at(place.name).dtype_name;
  const GgufType& type = *std::ranges::find(gguf_types(), type_name, &GgufType::name);
  QuantizedLayer layer{type_name, type.format, shape, type.floats};
  layer.read = [layer, place, &type, stored_row = std::move(stored_row)] {
    const Tensor stored = place.file->bytes(place.name);
    const std::int64_t row_bytes = layer.shape[1] / type.weights * type.bytes;
    return rearrange(layer, [&](std::int64_t row, std::span<const RowOut> rows) {
      for (const RowOut& out : rows) {
        const std::uint8_t* from = bytes_in(stored) + stored_row(row++) * row_bytes;
        if (type.read != nullptr) {
          type.read(from, from + row_bytes, out);
        } else {
          std::copy_n(from, row_bytes, out.codes);
        }
      }
    });
  };
  return layer;
}

Tensor GgufModel::vector(const std::string& name) const {
  const Place& place = tensors_.at(name);
  Tensor floats = (place.stored_row ? layer(name).read().codes : place.file->tensor(place.name))
                      .reshape(place.shape);
  if (place.restore == nullptr) return floats;
  const Tensor restored = Tensor::empty(DType::f32, place.shape);
  for (std::int64_t i = 0; i < floats.size(); ++i)
    store(restored, i, place.restore(load(floats, i)));
  return restored;
}

}  // namespace anybit::io
