#include "io/new_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/file.hpp"
#include "core/text.hpp"

namespace anybit::io {
namespace {

namespace fs = std::filesystem;

/// The folder's descriptor, locked; negative if another process has the lock.
int lock(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0 || flock(descriptor, LOCK_EX | LOCK_NB) == 0) return descriptor;
  close(descriptor);
  return -1;
}

/// A name that no person would have given a folder of theirs.
fs::path hidden_twin(const fs::path& path) {
  return path.parent_path() / concat(".", path.filename().string(), ".anybit");
}

void remove_abandoned(const fs::path& path) {
  const std::string prefix = hidden_twin(path).filename().string() + ".partial-";
  std::error_code error;
  for (fs::directory_iterator entry(path.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    if (!entry->path().filename().string().starts_with(prefix)) continue;
    if (const int descriptor = lock(entry->path()); descriptor >= 0) {
      std::error_code ignored;
      fs::remove_all(entry->path(), ignored);
      close(descriptor);
    }
  }
}

}  // namespace

NewFolder::NewFolder(const fs::path& path) {
  if (path.empty()) throw FileError("the name of the new folder is empty");
  std::error_code error;
  path_ = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) throw_file_error("write", path, error.value());
  if (!path_.has_filename()) path_ = path_.parent_path();
  if (fs::exists(fs::symlink_status(path_, error)) &&
      !(fs::is_directory(path_, error) && fs::is_empty(path_, error)))
    throw FileError(concat(path.string(), " already exists; name a new folder, or an empty one"));
  fs::create_directories(path_.parent_path(), error);
  remove_abandoned(path_);
  partial_ = partial_name(hidden_twin(path_));
  if (mkdir(partial_.c_str(), 0777) != 0) throw_file_error("write", path, errno);
  descriptor_ = lock(partial_);
}

NewFolder::~NewFolder() {
  std::error_code ignored;
  if (!partial_.empty()) fs::remove_all(partial_, ignored);
  if (descriptor_ >= 0) close(descriptor_);
}

void NewFolder::commit() {
  if (descriptor_ >= 0) fsync(descriptor_);
  if (rename(partial_.c_str(), path_.c_str()) != 0) throw_file_error("write", path_, errno);
  partial_.clear();
}

}  // namespace anybit::io
