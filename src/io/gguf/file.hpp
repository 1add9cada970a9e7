// One GGUF file, little-endian: "GGUF", a version, the counts of tensors and of keys; the keys with
// their typed values; each tensor's name, dimensions, type and offset; and then, aligned, the data.
#pragma once

#include "io/json.hpp"
#include "io/tensor_file.hpp"

namespace anybit::io {

/// Over all the lists of a header. A vocabulary with its merges has about a million.
inline constexpr std::uint64_t kMaxGgufItems = std::uint64_t{1} << 22;
inline constexpr std::size_t kMaxGgufHeader = std::size_t{128} << 20;

class GgufFile : public TensorFile {
 public:
  /// Maps the file and checks its whole header. Throws FileError, FormatError or Unsupported.
  explicit GgufFile(const std::filesystem::path& path);

  /// Its keys. A list of over 4,096 items is left out: `all_metadata` has those too, as text.
  const Json& metadata() const { return metadata_; }
  std::string all_metadata() const;

 private:
  Json metadata_;
};

/// For the beginning of a file. Throws as `GgufFile` does if what is there is wrong.
bool has_whole_gguf_header(const std::filesystem::path& path);

/// The model that this file is, or is a part of. The first part has the metadata. Parts are called
/// NAME-00001-of-00003.gguf, and so on.
std::vector<std::shared_ptr<const GgufFile>> open_gguf_parts(const std::filesystem::path& path);

}  // namespace anybit::io
