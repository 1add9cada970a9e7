#pragma once

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anybit/core/digest.hpp"
#include "anybit/core/tensor.hpp"
#include "core/fault_guard.hpp"
#include "core/file.hpp"

namespace anybit {

/// A whole file, mapped read-only. What another program writes into the file shows through, so a
/// result that was computed from it counts only once `check_unchanged` has passed.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  /// Throws FileError. Create it with `std::make_shared`: its tensors keep it alive.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return {data_, size_}; }

  /// Of these bytes, which it remembers. Not for several threads at once.
  Digest digest(std::size_t offset, std::size_t size);
  /// Throws FileError if the file has been written to or cut short since it was opened. If there
  /// are digests, only other contents in their parts count, so that a `touch` does no harm.
  void check_unchanged() const;

  /// A read-only view at `offset`, which the caller has checked; a copy if the offset is not
  /// aligned. When the last handle goes, its pages leave the process's resident set, so a file can
  /// be read tensor by tensor without ever being resident as a whole.
  Tensor tensor(std::size_t offset, const TensorType& type) const;

 private:
  struct Part {
    std::size_t offset, size;
    Digest digest;
  };

  void release(std::size_t offset, std::size_t size) const;
  Digest digest_now(std::size_t offset, std::size_t size) const;
  bool has_same_contents(const FileStamp& now) const;

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  InputFile file_;
  std::optional<FaultGuard> guard_;
  FileStamp opened_;
  std::vector<Part> parts_;
  /// `FileStamp::changed` when the contents were last found to be the same.
  mutable std::atomic<std::int64_t> checked_at_;
  mutable std::atomic<bool> overwritten_ = false;
};

/// For those of the files that are still mapped.
void check_unchanged(std::span<const std::weak_ptr<const MappedFile>> files);

}  // namespace anybit
