#include "io/gguf/model.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "io/gguf/architectures.hpp"

namespace anybit::io {
namespace {

/// Ollama keeps a model's towers for pictures and sound, and its drafting head, in the same file.
bool is_of_another_tower(std::string_view name) {
  return std::ranges::any_of(std::array{"v.", "a.", "mm.", "mtp.", "model.vision_tower."},
                             [&](const char* start) { return name.starts_with(start); });
}

/// A name that has a meaning of its own in this architecture is no factor.
void attach_factors(GgufPlaces& stored, const GgufArchitecture& architecture) {
  for (auto& [name, place] : stored) {
    if (!name.ends_with(".weight")) continue;
    const std::string own = name.substr(0, name.rfind('.')) + ".scale";
    const std::string ours = architecture.renamed(name);
    if (architecture.renamed(own) != ours.substr(0, ours.rfind('.')) + ".scale") continue;
    if (auto factors = stored.extract(own))
      place.factors = std::make_shared<const GgufPlace>(std::move(factors.mapped()));
  }
}

/// The converter's `--fuse-qkv` puts them one below the other. The queries are as wide as the
/// input of the layer's last matrix, and the keys as wide as the values.
void split_queries_keys_and_values(GgufPlaces& stored, const GgufArchitecture& architecture) {
  std::vector<std::string> fused;
  for (const auto& [name, place] : stored) {
    if (name.ends_with(".attn_qkv.weight") || name.ends_with(".attn_qkv.bias"))
      fused.push_back(name);
  }
  for (const std::string& name : fused) {
    const std::string layer = name.substr(0, name.find("attn_qkv."));
    auto last = stored.find(layer + "attn_output.weight");
    if (last == stored.end()) last = stored.find(layer + "attn_out.weight");
    const GgufPlace whole = stored.at(name);
    if (last == stored.end() || whole.shape.rank() == 0) continue;
    const std::int64_t queries = architecture.rows_for_each_query * last->second.shape.columns();
    const std::int64_t keys = (whole.shape[0] - queries) / 2;
    if (keys <= 0 || queries + 2 * keys != whole.shape[0]) continue;
    const std::string end = name.substr(name.rfind('.'));
    stored.erase(name);
    stored.insert_or_assign(concat(layer, "attn_q", end), whole.part(0, queries));
    stored.insert_or_assign(concat(layer, "attn_k", end), whole.part(queries, keys));
    stored.insert_or_assign(concat(layer, "attn_v", end), whole.part(queries + keys, keys));
  }
}

}  // namespace

GgufModel::GgufModel(const std::filesystem::path& path) {
  const std::vector<std::shared_ptr<const GgufFile>> parts = open_gguf_parts(path);
  first_ = parts.front();
  const Json& metadata = first_->metadata();
  if (const Json kind = metadata["general.type"]; kind.string("model") == "adapter")
    throw Unsupported(
        concat(kind.describe(), "; name its base model, and give this as the adapter"));
  metadata["prism.hadamard.version"].refuse_if_set();  // Its weights are for rotated inputs.
  const GgufArchitecture& architecture = find_gguf_architecture(*first_);
  const auto add = [&](GgufPlaces& places, const std::string& name, const GgufPlace& place) {
    if (!places.emplace(name, place).second)
      throw FormatError(concat(place.file->source(), ": tensor ", place.name, " is there twice"));
  };
  GgufPlaces stored;
  for (const auto& part : parts) {
    for (const auto& [name, entry] : part->entries()) {
      // Those scales are for activations in few bits, and we go by the precision.
      if (!is_of_another_tower(name) && !name.ends_with(".input_scale"))
        add(stored, name, {part, name, entry.shape});
    }
  }
  attach_factors(stored, architecture);
  if (architecture.rows_for_each_query != 0) split_queries_keys_and_values(stored, architecture);
  for (const auto& [name, place] : stored) add(tensors_, architecture.renamed(name), place);
  config_ = Json::parse(bytes_of(write_config(architecture, *first_, tensors_)), first_->source());
  if (architecture.reorder != nullptr) architecture.reorder(config_, tensors_);
  const std::int64_t blocks = metadata[concat(architecture.name, ".block_count")].integer(1, 4096);
  for (std::int64_t i = config_["num_hidden_layers"].integer(1, blocks); i < blocks; ++i) {
    const std::string layer = concat("blk.", i, ".");
    for (auto next = tensors_.begin(); next != tensors_.end();) {
      if (const auto own = next++; own->second.name.starts_with(layer))
        mtp_tensors_.insert(tensors_.extract(own));
    }
  }
}

GgufModel GgufModel::mtp_layers() const {
  GgufModel other = *this;
  other.tensors_ = std::exchange(other.mtp_tensors_, {});
  return other;
}

}  // namespace anybit::io
