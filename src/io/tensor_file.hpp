// A mapped file of named tensors. Each container is a subclass whose constructor reads the header.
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

class TensorFile {
 public:
  struct Entry {
    /// As the file spells it. A dtype that we lack is an error only if that tensor is used.
    std::string dtype_name;
    std::optional<DType> dtype;
    Shape shape;
    /// From the start of the tensors' data.
    std::size_t begin;
    std::size_t end;
  };

  const std::string& source() const { return source_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  /// Where the tensors' data begins.
  std::size_t data_offset() const { return data_offset_; }
  /// A read-only view of one of `entries()`.
  Tensor tensor(const std::string& name) const;
  /// The same as flat u8, whatever its dtype.
  Tensor bytes(const std::string& name) const;
  /// Of the whole file, or of one tensor's bytes.
  Digest digest(const Entry* only = nullptr) const;
  std::weak_ptr<const MappedFile> mapping() const { return file_; }

 protected:
  /// Throws FileError, or FormatError for a placeholder of Git LFS.
  explicit TensorFile(const std::filesystem::path& path);

  std::string source_;
  std::shared_ptr<MappedFile> file_;
  std::size_t data_offset_ = 0;
  std::map<std::string, Entry> entries_;
};

}  // namespace anybit::io
