#pragma once

#include <filesystem>

namespace anybit::io {

/// A folder that appears whole or not at all. It is filled under another name beside its place,
/// and that is removed if the object goes before `commit`, or by the next writer after a crash.
class NewFolder {
 public:
  /// A folder that holds only this, which is its writer's unfinished work, counts as empty.
  static constexpr const char* kWork = "anybit-resume";

  /// Throws FileError if `path` exists and is not an empty folder.
  explicit NewFolder(const std::filesystem::path& path);
  ~NewFolder();
  NewFolder(const NewFolder&) = delete;
  NewFolder& operator=(const NewFolder&) = delete;

  /// Where to write.
  const std::filesystem::path& partial() const { return partial_; }
  /// A folder that already exists stays, since it may be a mount or a working directory, or have
  /// its own permissions. It is filled from within, and the file `last` is what makes it whole.
  void commit(const std::filesystem::path& last);

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  /// Locked for as long as this process lives, which tells others that the folder is in use.
  int descriptor_ = -1;
};

}  // namespace anybit::io
