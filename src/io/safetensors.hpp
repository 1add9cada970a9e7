// The safetensors format: a little-endian u64, that many bytes of JSON that give each tensor's
// dtype, shape and byte range, and then the tensors, with no gap and no overlap.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "anybit/core/digest.hpp"
#include "core/mapped_file.hpp"

namespace anybit::io {

inline constexpr std::size_t kMaxTensors = 200'000;

/// Such as "BF16".
std::string_view safetensors_name(DType dtype);

class SafetensorsFile {
 public:
  struct Entry {
    /// As the file spells it. A dtype that we lack is an error only if that tensor is used.
    std::string dtype_name;
    std::optional<DType> dtype;
    Shape shape;
    std::size_t begin;
    std::size_t end;
  };

  /// Maps the file and checks its whole header. Throws FileError or FormatError.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  /// A read-only view of one of `entries()`.
  Tensor tensor(const std::string& name) const;
  /// Of all its bytes. It reads them, but they do not stay in the resident set.
  Digest digest() const;
  const FileStamp& stamp() const { return file_->stamp(); }

 private:
  std::string source_;
  std::shared_ptr<MappedFile> file_;
  std::size_t data_offset_ = 0;
  std::map<std::string, Entry> entries_;
};

}  // namespace anybit::io
