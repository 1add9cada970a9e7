#include "io/safetensors_writer.hpp"

#include "core/allocator.hpp"
#include "core/text.hpp"
#include "io/json.hpp"
#include "io/safetensors.hpp"

namespace anybit::io {

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, const Types& types)
    : file_(path, NewFile::Access::usual) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::size_t offset = 0;
  // The widest elements first, so that every tensor is aligned without gaps.
  for (const std::int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, type] : types) {
      if (size_of(type.dtype) != width) continue;
      header += concat(",", io::quoted(name), R"(:{"dtype":")", safetensors_name(type.dtype),
                       R"(","shape":)", type.shape, R"(,"data_offsets":[)", offset, ",",
                       offset + type.bytes(), "]}");
      unwritten_[name] = {offset, type.bytes()};
      offset += type.bytes();
    }
  }
  header += '}';
  data_offset_ = round_up(sizeof(std::uint64_t) + header.size(), kAlignment);
  header.resize(data_offset_ - sizeof(std::uint64_t), ' ');
  file_.append(bytes_of(std::uint64_t{header.size()}));
  file_.append(bytes_of(header));
}

void SafetensorsWriter::write(const std::string& name, std::span<const std::byte> bytes) {
  const auto place = unwritten_.find(name);
  if (place == unwritten_.end() || place->second.bytes != bytes.size())
    throw Error(concat("safetensors: tensor ", name, " is not as it was declared"));
  file_.write(data_offset_ + place->second.offset, bytes);
  unwritten_.erase(place);
}

void SafetensorsWriter::commit() {
  if (!unwritten_.empty())
    throw Error(concat("safetensors: tensor ", unwritten_.begin()->first, " was not written"));
  file_.commit(NewFile::Flush::durable);
}

}  // namespace anybit::io
