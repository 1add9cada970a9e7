// Files that are read or written at offsets. Every failure is a FileError that names the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace anybit {

/// The bytes of a value or of an array, for stored formats. They are all little-endian.
template <class T>
std::span<const std::byte> bytes_of(const T& value) {
  if constexpr (requires { value.data(); }) {
    return std::as_bytes(std::span(value));
  } else {
    return std::as_bytes(std::span(&value, 1));
  }
}

template <class T>
std::span<std::byte> writable_bytes_of(T& value) {
  return {const_cast<std::byte*>(bytes_of(value).data()), bytes_of(value).size()};
}

/// What the file system says of a file's contents. The times are in nanoseconds.
struct FileStamp {
  std::int64_t size = 0;
  std::int64_t modified = 0;
  /// Unlike `modified`, no program can set this. But a rename or a new link moves it too.
  std::int64_t changed = 0;
  bool operator==(const FileStamp& other) const = default;
};

class InputFile {
 public:
  /// It must be a regular file.
  explicit InputFile(std::filesystem::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  std::size_t size() const { return size_; }
  bool belongs_to_this_user() const { return own_; }
  /// As it is now, whatever has become of its name.
  FileStamp stamp() const;
  /// Throws FormatError if the file ends first.
  void read(std::size_t offset, std::span<std::byte> to) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  std::size_t size_ = 0;
  bool own_ = false;
};

/// A file that appears whole or not at all. Until `commit` it is `path` + ".partial-" + a few
/// letters, which is locked, and is removed if the object goes first.
class NewFile {
 public:
  enum class Access : bool { usual, owner_only };
  /// With `durable`, the contents reach the disk before the name does.
  enum class Flush : bool { lazy, durable };

  NewFile(std::filesystem::path path, Access access);
  ~NewFile();
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  void write(std::size_t offset, std::span<const std::byte> bytes);
  void append(std::span<const std::byte> bytes) { write(end_, bytes); }
  const std::filesystem::path& partial_path() const { return partial_; }
  /// Replaces any file at `path`.
  void commit(Flush flush);

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
  int lock_ = -1;
  std::size_t end_ = 0;
};

/// Makes what is missing of the folder and its parents, for their owner alone.
void make_private_folder(const std::filesystem::path& folder);

/// `path` + ".partial-" + random letters.
std::filesystem::path partial_name(const std::filesystem::path& path);

/// Opens a file or folder of such a name and locks it, to show that it is in use. Negative if it
/// is locked already.
int lock_partial(const std::filesystem::path& partial);
/// Removes what has a partial name of `path` and is not locked: its writer was killed.
void remove_abandoned(const std::filesystem::path& path);

[[noreturn]] void throw_file_error(const char* verb, const std::filesystem::path& path, int code);

}  // namespace anybit
