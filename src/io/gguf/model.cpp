#include "io/gguf/model.hpp"

#include <algorithm>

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
  return result.append(name);
}

/// llama.cpp rotates neighbours in a head, where transformers rotates its two halves. So Llama's Q
/// and K are stored with the halves of each head interleaved.
std::int64_t interleaved_row(std::int64_t row, std::int64_t head_size) {
  if (head_size == 0) return row;
  const std::int64_t within = row % head_size;
  return row - within + within % (head_size / 2) * 2 + within / (head_size / 2);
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
  const GgufArchitecture& architecture =
      find_gguf_architecture(metadata["general.architecture"].string(), first_->source());
  for (const auto& part : parts) {
    for (const auto& entry : part->entries()) {
      if (!tensors_.emplace(renamed(entry.first, architecture), Place{part, entry.first}).second)
        throw FormatError(concat(part->source(), ": tensor ", entry.first, " is there twice"));
    }
  }
  config_ = Json::parse(bytes_of(write_config(architecture, *first_, tensors_)), first_->source());
  if (architecture.interleaves_heads) interleaved_head_size_ = config_["head_dim"].integer(0, 1 << 24);
}

std::int64_t GgufModel::interleaving(const std::string& name) const {
  const std::string& own = tensors_.at(name).name;
  const bool rotated =
      own.find(".attn_q.") != std::string::npos || own.find(".attn_k.") != std::string::npos;
  return rotated ? interleaved_head_size_ : 0;
}

QuantizedLayer GgufModel::layer(const std::string& name) const {
  const Place& place = tensors_.at(name);
  const Shape& stored = place.file->entries().at(place.name).shape;
  const Shape shape = stored.rank() == 1 ? Shape{stored[0], 1} : stored;
  const std::int64_t head_size = interleaving(name);
  QuantizedLayer layer =
      rows(name, shape, [head_size](std::int64_t row) { return interleaved_row(row, head_size); });
  if (layer.format.family == Family::floats && head_size == 0)
    layer.read = [=] { return MatrixInputs<Tensor>{place.file->tensor(place.name).reshape(shape)}; };
  return layer;
}

QuantizedLayer GgufModel::rows(const std::string& name, const Shape& shape,
                               std::function<std::int64_t(std::int64_t)> stored_row) const {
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
  const Tensor stored = place.file->tensor(place.name);
  return interleaving(name) == 0 ? stored : layer(name).read().codes.reshape(stored.shape());
}

}  // namespace anybit::io
