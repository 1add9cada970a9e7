#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "anybit/core/tensor.hpp"
#include "core/file.hpp"

namespace anybit {

/// A whole file, mapped read-only. It must not shrink while it is mapped.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  /// Throws FileError. Create it with `std::make_shared`: its tensors keep it alive.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return {data_, size_}; }
  const FileStamp& stamp() const { return stamp_; }

  /// A read-only view at `offset`, which the caller has checked; a copy if the offset is not
  /// aligned. When the last handle goes, its pages leave the process's resident set, so a file can
  /// be read tensor by tensor without ever being resident as a whole.
  Tensor tensor(std::size_t offset, const TensorType& type) const;

 private:
  void release(std::size_t offset, std::size_t size) const;

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  FileStamp stamp_;
};

/// Where `paged_out` writes: TMPDIR, or else /var/tmp, which unlike /tmp is seldom in RAM.
std::filesystem::path paging_folder();
/// A copy of its bytes, in a file that has no name. Throws FileError.
std::shared_ptr<MappedFile> paged_out(const Tensor& tensor);

}  // namespace anybit
