#include "runtime/plugin/notes.hpp"

#include <fstream>
#include <sstream>

#include "anybit/runtime/prefix_cache.hpp"
#include "core/file.hpp"
#include "core/text.hpp"

namespace anybit::plugin {

Notes::Notes(const std::filesystem::path& library) {
  try {
    const FileStamp stamp = InputFile(library).stamp();
    const Digest build = Digest::of(concat(ANYBIT_VERSION, " ", stamp.size, " ", stamp.modified));
    file_ = default_cache_folder() / "devices" / concat(library.stem().string(), "-", build.hex());
  } catch (const Error&) {
    return;  // There is no such library, or no folder for the cache.
  }
  std::ifstream lines(file_);
  for (std::string line, device, key; std::getline(lines, line);) {
    std::istringstream fields(line);
    if (std::int64_t value = 0; fields >> device >> value >> std::ws && std::getline(fields, key))
      values_[key][device] = value;
  }
}

void Notes::attach(const anybit_plugin& table) {
  const bool has_notes = table.size > offsetof(anybit_plugin, take_notes);
  device_ =
      Digest::of(concat(table.runtime, "\n", has_notes && table.driver ? table.driver : "")).hex();
  table_ = {sizeof(table_), this,
            [](void* self, const char* key) {
              return static_cast<Notes*>(self)->recall(key).value_or(-1);
            },
            [](void* self, const char* key, std::int64_t value) {
              static_cast<Notes*>(self)->remember(key, value);
            }};
  if (has_notes && table.take_notes != nullptr) table.take_notes(table.context, &table_);
}

std::optional<std::int64_t> Notes::recall(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = values_.find(key);
  if (found == values_.end() || !found->second.contains(device_)) return std::nullopt;
  return found->second.at(device_);
}

std::optional<std::int64_t> Notes::recall_any(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  std::optional<std::int64_t> largest;
  if (const auto found = values_.find(key); found != values_.end()) {
    for (const auto& [device, value] : found->second) largest = std::max(largest, {value});
  }
  return largest;
}

bool Notes::remember(const std::string& key, std::int64_t value) {
  const std::lock_guard lock(mutex_);
  values_[key][device_] = value;
  try {
    make_private_folder(file_.parent_path());
  } catch (const Error&) {
    return false;
  }
  // A short line is appended whole, so processes may share the file. The last of a key counts.
  return !(std::ofstream(file_, std::ios::app)
           << concat(device_, " ", value, " ", key, "\n") << std::flush)
              .fail();
}

}  // namespace anybit::plugin
