#include "core/mapped_file.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "anybit/core/memory.hpp"
#include "anybit/core/parallel.hpp"
#include "core/allocator.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

std::atomic<std::size_t> mapped_bytes{0};

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : file_(path) {
  opened_ = file_.stamp();
  checked_at_ = opened_.changed;
  if (opened_.size == 0) return;
  const auto size = static_cast<std::size_t>(opened_.size);
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
  if (data == MAP_FAILED) throw_file_error("read", path, errno);
  data_ = static_cast<std::byte*>(data);
  size_ = size;
  mapped_bytes += size_;
  guard_.emplace(std::span(data_, size_));
}

MappedFile::~MappedFile() {
  guard_.reset();
  if (size_ != 0) munmap(data_, size_);
  mapped_bytes -= size_;
}

Digest MappedFile::digest_now(std::size_t offset, std::size_t size) const {
  constexpr std::size_t kPiece = std::size_t{4} << 20;
  std::vector<Digest> pieces((size + kPiece - 1) / kPiece);
  parallel_for(std::ssize(pieces), 1, [&](std::int64_t begin, std::int64_t end) {
    for (auto i = static_cast<std::size_t>(begin); i < static_cast<std::size_t>(end); ++i) {
      const std::size_t length = std::min(kPiece, size - i * kPiece);
      pieces[i] = Digest::of(bytes().subspan(offset + i * kPiece, length));
      release(offset + i * kPiece, length);
    }
  });
  return Digest::of(bytes_of(pieces));
}

Digest MappedFile::digest(std::size_t offset, std::size_t size) {
  const Digest digest = digest_now(offset, size);
  // Its header has been read already, and would be that of other contents.
  if (file_.stamp().modified != opened_.modified) overwritten_ = true;
  parts_.push_back({offset, size, digest});
  return digest;
}

bool MappedFile::has_same_contents(const FileStamp& now) const {
  if (now.size != opened_.size) return false;
  if (parts_.empty()) return now.modified == opened_.modified;
  return std::ranges::all_of(
      parts_, [&](const Part& part) { return digest_now(part.offset, part.size) == part.digest; });
}

void MappedFile::check_unchanged() const {
  for (FileStamp now = file_.stamp();
       !overwritten_ && (now.changed != checked_at_ || now.size != opened_.size);
       now = file_.stamp()) {
    if (has_same_contents(now)) {
      checked_at_ = now.changed;
    } else {
      overwritten_ = true;
    }
  }
  if (overwritten_ || (guard_ && guard_->faulted())) {
    throw FileError(concat(file_.path().string(),
                           " has been overwritten or cut short since it was opened; load the "
                           "model again"));
  }
}

void check_unchanged(std::span<const std::weak_ptr<const MappedFile>> files) {
  for (const auto& file : files) {
    if (const auto mapped = file.lock()) mapped->check_unchanged();
  }
}

Tensor MappedFile::tensor(std::size_t offset, const TensorType& type) const {
  const std::span<const std::byte> range = bytes().subspan(offset, type.bytes());
  const std::shared_ptr<const void> pages(
      range.data(), [file = shared_from_this(), offset, size = range.size()](const void*) {
        file->release(offset, size);
      });
  if (offset % static_cast<std::size_t>(size_of(type.dtype)) != 0) {
    return Tensor::copy_of(range, type);
  }
  return Tensor::borrow(static_cast<const void*>(range.data()), type, pages);
}

void MappedFile::release(std::size_t offset, std::size_t size) const {
  // A fault also maps the pages around it, up to a huge page. Dropping a neighbour's pages is
  // harmless: they come back from the page cache.
  constexpr std::size_t kFaultReach = std::size_t{2} << 20;
  const std::size_t first = offset / kFaultReach * kFaultReach;
  const std::size_t last = std::min(round_up(offset + size, kFaultReach), size_);
  madvise(data_ + first, last - first, MADV_DONTNEED);
}

std::size_t get_mapped_memory() { return mapped_bytes; }

}  // namespace anybit
