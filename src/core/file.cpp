#include "core/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "core/text.hpp"

namespace anybit {
namespace {

/// macOS refuses to read or write 2 GiB in one call.
constexpr std::size_t kLargestTransfer = std::size_t{1} << 30;

bool reach_the_disk(int descriptor) {
#ifdef F_FULLFSYNC  // On macOS, fsync stops at the drive's cache.
  if (fcntl(descriptor, F_FULLFSYNC) == 0) return true;
#endif
  return fsync(descriptor) == 0;
}

}  // namespace

static_assert(std::endian::native == std::endian::little, "stored formats are read in place");

void throw_file_error(const char* verb, const std::filesystem::path& path, int code) {
  throw FileError(
      concat("cannot ", verb, " ", path.string(), ": ", std::generic_category().message(code)));
}

void make_private_folder(const std::filesystem::path& folder) {
  if (mkdir(folder.c_str(), 0700) == 0 || errno == EEXIST) return;
  if (errno == ENOENT && folder.has_relative_path()) {
    make_private_folder(folder.parent_path());
    if (mkdir(folder.c_str(), 0700) == 0 || errno == EEXIST) return;
  }
  throw_file_error("make", folder, errno);
}

std::filesystem::path partial_name(const std::filesystem::path& path) {
  std::random_device random;
  return concat(path.string(), ".partial-", std::hex, random() | 1U << 31, random() | 1U << 31);
}

int lock_partial(const std::filesystem::path& partial) {
  const int descriptor = open(partial.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0 || flock(descriptor, LOCK_EX | LOCK_NB) == 0) return descriptor;
  close(descriptor);
  return -1;
}

void remove_abandoned(const std::filesystem::path& path) {
  constexpr std::size_t kFewestLetters = 12;  // A name with fewer might be a person's.
  const std::string prefix = path.filename().string() + ".partial-";
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::absolute(path, error).parent_path();
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with(prefix) || name.size() < prefix.size() + kFewestLetters ||
        name.find_first_not_of("0123456789abcdef", prefix.size()) != std::string::npos) {
      continue;
    }
    if (const int descriptor = lock_partial(entry->path()); descriptor >= 0) {
      std::error_code ignored;
      std::filesystem::remove_all(entry->path(), ignored);
      close(descriptor);
    }
  }
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) throw_file_error("read", path_, errno);
  struct stat status{};
  int failure = fstat(descriptor_, &status) == 0 ? 0 : errno;
  if (failure == 0 && !S_ISREG(status.st_mode)) failure = S_ISDIR(status.st_mode) ? EISDIR : ENODEV;
  if (failure != 0) {
    close(descriptor_);
    throw_file_error("read", path_, failure);
  }
  size_ = static_cast<std::size_t>(status.st_size);
  own_ = status.st_uid == geteuid();
}

FileStamp InputFile::stamp() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) throw_file_error("read", path_, errno);
  const auto nanoseconds = [](const timespec& time) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
                                     static_cast<std::uint64_t>(time.tv_nsec));
  };
#ifdef __APPLE__
  return {status.st_size, nanoseconds(status.st_mtimespec), nanoseconds(status.st_ctimespec)};
#else
  return {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
#endif
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(std::size_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_, to.data(), std::min(to.size(), kLargestTransfer),
                                static_cast<off_t>(offset));
    if (count == 0) throw FormatError(concat(path_.string(), ": the file is cut off"));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_file_error("read", path_, errno);
    offset += static_cast<std::size_t>(count);
    to = to.subspan(static_cast<std::size_t>(count));
  }
}

NewFile::NewFile(std::filesystem::path path, Access access) : path_(std::move(path)) {
  // Until it is locked, another writer may take it for abandoned and remove it.
  for (struct stat status{}; status.st_nlink == 0;) {
    if (descriptor_ >= 0) close(descriptor_);
    partial_ = partial_name(path_);
    descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                       access == Access::owner_only ? 0600 : 0666);
    if (descriptor_ < 0) throw_file_error("write", path_, errno);
    if (flock(descriptor_, LOCK_EX) != 0 || fstat(descriptor_, &status) != 0) break;
  }
  lock_ = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);  // Holds the lock from `close` to `rename`.
}

NewFile::~NewFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!partial_.empty()) unlink(partial_.c_str());
  if (lock_ >= 0) close(lock_);
}

void NewFile::write(std::size_t offset, std::span<const std::byte> bytes) {
  end_ = std::max(end_, offset + bytes.size());
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(descriptor_, bytes.data(), std::min(bytes.size(), kLargestTransfer),
               static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw_file_error("write", path_, count < 0 ? errno : ENOSPC);
    offset += static_cast<std::size_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void NewFile::commit(Flush flush) {
  if ((flush == Flush::durable && !reach_the_disk(descriptor_)) ||
      close(std::exchange(descriptor_, -1)) != 0 || rename(partial_.c_str(), path_.c_str()) != 0) {
    throw_file_error("write", path_, errno);
  }
  partial_.clear();
}

}  // namespace anybit
