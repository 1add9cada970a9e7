#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <string>

#include "core/file.hpp"

namespace anybit {

/// A new folder in the system's place for them, which goes with the object.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "anybit-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw_file_error("make", pattern, errno);
    path_ = pattern;
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  /// Gives the file's path. The name may have folders in it.
  std::filesystem::path write(const std::string& name, const std::string& content) const {
    std::filesystem::path path = path_ / name;
    std::filesystem::create_directories(path.parent_path());
    if (!(std::ofstream(path, std::ios::binary) << content << std::flush))
      throw_file_error("write", path, errno);
    return path;
  }

 private:
  std::filesystem::path path_;
};

}  // namespace anybit
