#include "core/mapped_file.hpp"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>

#include "anybit/core/memory.hpp"
#include "core/allocator.hpp"
#include "core/file.hpp"

namespace anybit {
namespace {

std::atomic<std::size_t> mapped_bytes{0};

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const InputFile file(path);
  stamp_ = file.stamp();
  if (file.size() == 0) return;
  void* data = mmap(nullptr, file.size(), PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (data == MAP_FAILED) throw_file_error("read", path, errno);
  data_ = static_cast<std::byte*>(data);
  size_ = file.size();
  mapped_bytes += size_;
}

MappedFile::~MappedFile() {
  if (size_ != 0) munmap(data_, size_);
  mapped_bytes -= size_;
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

std::filesystem::path paging_folder() {
  const char* chosen = std::getenv("TMPDIR");  // NOLINT(concurrency-mt-unsafe)
  return chosen != nullptr && *chosen != 0 ? chosen : "/var/tmp";
}

std::shared_ptr<MappedFile> paged_out(const Tensor& tensor) {
  NewFile file(paging_folder() / "anybit-paged", NewFile::Access::owner_only);
  file.append({tensor.raw(), tensor.bytes()});
  return std::make_shared<MappedFile>(file.partial_path());
}

std::size_t get_mapped_memory() { return mapped_bytes; }

}  // namespace anybit
