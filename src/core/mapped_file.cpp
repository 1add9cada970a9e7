#include "core/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "anybit/core/memory.hpp"
#include "core/allocator.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

std::atomic<std::size_t> mapped_bytes{0};

[[noreturn]] void cannot_read(const std::filesystem::path& path, int code) {
  throw FileError(
      concat("cannot read ", path.string(), ": ", std::generic_category().message(code)));
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) cannot_read(path, errno);
  struct stat status{};
  int failure = fstat(descriptor, &status) == 0 ? 0 : errno;
  if (failure == 0 && !S_ISREG(status.st_mode)) failure = S_ISDIR(status.st_mode) ? EISDIR : ENODEV;
  if (failure == 0 && status.st_size > 0) {
    size_ = static_cast<std::size_t>(status.st_size);
    void* data = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED) failure = errno;
    data_ = static_cast<std::byte*>(data);
  }
  close(descriptor);
  if (failure != 0) cannot_read(path, failure);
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

std::size_t get_mapped_memory() { return mapped_bytes; }

}  // namespace anybit
