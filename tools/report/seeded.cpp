#include "seeded.hpp"

#include <cmath>
#include <cstring>

#include "anybit/timing.hpp"
#include "core/text.hpp"
#include "io/gguf/writer.hpp"
#include "io/safetensors_writer.hpp"

namespace anybit::report {
namespace {

namespace fs = std::filesystem;

/// The size of random weights that keeps activations near 1.
float size_for(const Shape& shape) {
  return shape.rank() == 1 ? 2 : 2 / std::sqrt(static_cast<float>(shape.columns()));
}

void write_safetensors(const fs::path& folder, const ModelShape& m) {
  fs::create_directories(folder);
  const std::string text = config_of(m).dump();
  NewFile file(folder / "config.json", NewFile::Access::usual);
  file.write(0, std::as_bytes(std::span(text)));
  file.commit(NewFile::Flush::lazy);

  io::SafetensorsWriter::Types types;
  for (const Weight& weight : weights_of(m)) types[weight.name] = {DType::f16, weight.shape};
  io::SafetensorsWriter writer(folder / "model.safetensors", types);
  std::uint64_t seed = 0;
  for (const auto& [name, type] : types)
    writer.write(name, random_tensor(type, ++seed, size_for(type.shape)));
  writer.commit();
}

const io::GgufType& gguf_type(const Weight& weight, std::string_view format) {
  const bool wider = format == "Q4_K" && (weight.gguf_name.starts_with("token_embd") ||
                                          weight.gguf_name.ends_with("attn_v.weight"));
  const std::string_view name = weight.shape.rank() == 1 ? "F32" : wider ? "Q6_K" : format;
  return io::gguf_type(name);
}

/// Random bytes, but for each block's f16 scales. Their signs vary, so that no bias builds up.
Tensor random_blocks(const io::GgufType& type, const Shape& shape, std::uint64_t seed) {
  if (shape.rank() == 1) return random_tensor({DType::f32, shape}, seed, size_for(shape));
  const std::int64_t count = shape.size() / type.weights;
  const Tensor blocks = random_tensor({DType::u8, {count, type.bytes}}, seed);
  const std::map<std::string_view, float> largest{
      {"Q4_0", 8}, {"Q8_0", 128}, {"Q4_K", 450}, {"Q6_K", 2400}};
  const float size = size_for(shape) / largest.at(type.name);
  for (std::int64_t i = 0; i < count; ++i) {
    std::byte* block = blocks.raw() + i * type.bytes;
    const float scale = std::to_integer<int>(block[0]) % 2 == 0 ? size : -size;
    const std::array scales{Float16(scale), Float16(7.5F * scale)};
    std::memcpy(block + (type.name == "Q6_K" ? type.bytes - 2 : 0), scales.data(),
                type.name == "Q4_K" ? 4 : 2);
  }
  return blocks;
}

void write_gguf(const fs::path& path, const ModelShape& m, std::string_view format) {
  const nlohmann::json keys{
      {"general.architecture", "llama"},       {"llama.attention.layer_norm_rms_epsilon", 1e-5},
      {"llama.block_count", m.layers},         {"llama.context_length", m.context},
      {"llama.embedding_length", m.width},     {"llama.feed_forward_length", m.inner},
      {"llama.attention.head_count", m.heads}, {"llama.attention.head_count_kv", m.kv_heads}};
  io::GgufWriter::Entries entries;
  for (const Weight& weight : weights_of(m))
    entries[weight.gguf_name] = {&gguf_type(weight, format), weight.shape};
  const std::string header = io::GgufWriter::header(std::array{keys.dump()}, entries);

  NewFile file(path, NewFile::Access::usual);
  file.write(0, std::as_bytes(std::span(header)));
  std::size_t offset = header.size();
  for (std::uint64_t seed = 0; const auto& [name, entry] : entries) {
    const Tensor blocks = random_blocks(*entry.type, entry.shape, seed++);
    file.write(offset, {blocks.raw(), blocks.bytes()});
    offset += entry.bytes();
  }
  file.commit(NewFile::Flush::lazy);
}

}  // namespace

fs::path seeded_model(const fs::path& folder, const ModelShape& shape, std::string_view format) {
  const bool gguf = format != "f16";
  fs::path path = folder / concat(shape.name, "-", format, gguf ? ".gguf" : "");
  if (!gguf && !fs::exists(path / "model.safetensors")) write_safetensors(path, shape);
  if (gguf && !fs::exists(path)) write_gguf(path, shape, format);
  return path;
}

}  // namespace anybit::report
