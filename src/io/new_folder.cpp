#include "io/new_folder.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "core/file.hpp"
#include "core/text.hpp"

namespace anybit::io {

namespace fs = std::filesystem;

NewFolder::NewFolder(const fs::path& path) {
  if (path.empty()) throw FileError("the name of the new folder is empty");
  std::error_code error;
  path_ = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) throw_file_error("write", path, error.value());
  if (!path_.has_filename()) path_ = path_.parent_path();
  const fs::path stem = (fs::is_directory(path_, error) ? path_ : path_.parent_path()) /
                        concat(".", path_.filename().string(), ".anybit");
  remove_abandoned(stem);
  const auto is_work = [](const fs::directory_entry& entry) {
    return entry.path().filename() == kWork;
  };
  if (fs::exists(fs::symlink_status(path_, error)) &&
      !(std::all_of(fs::directory_iterator(path_, error), {}, is_work) && !error)) {
    throw FileError(concat(path.string(), " already exists; name a new folder, or an empty one"));
  }
  fs::create_directories(path_.parent_path(), error);
  partial_ = partial_name(stem);
  if (mkdir(partial_.c_str(), 0777) != 0) throw_file_error("write", path, errno);
  descriptor_ = lock_partial(partial_);
}

NewFolder::~NewFolder() {
  std::error_code ignored;
  fs::remove_all(partial_, ignored);
  if (descriptor_ >= 0) close(descriptor_);
}

void NewFolder::commit(const fs::path& last) {
  const auto move = [](const fs::path& from, const fs::path& to) {
    if (rename(from.c_str(), to.c_str()) != 0) throw_file_error("write", to, errno);
  };
  if (descriptor_ >= 0) fsync(descriptor_);
  if (partial_.parent_path() != path_) return move(partial_, path_);
  const std::vector<fs::path> files{fs::directory_iterator(partial_), {}};
  for (const fs::path& file : files) {
    if (file.filename() != last) move(file, path_ / file.filename());
  }
  move(partial_ / last, path_ / last);
}

}  // namespace anybit::io
