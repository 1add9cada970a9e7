#include "runtime/plugin/libraries.hpp"

#include <dlfcn.h>
#if __has_include(<link.h>)
#include <link.h>
#endif

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "core/file.hpp"
#include "core/text.hpp"
#include "runtime/plugin/connection.hpp"

namespace anybit::plugin {
namespace {

namespace fs = std::filesystem;

/// Not just "plugins": anybit may be linked into a program that has a folder of that name.
constexpr const char* kFolder = "anybit-plugins";

/// The program or library that this code is in; empty if that cannot be told for certain. The name
/// that the loader remembers may be relative, and so depend on the working directory.
fs::path own_binary() {
  const auto address = reinterpret_cast<std::uintptr_t>(&own_binary);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    std::uintptr_t first = 0;
    std::uintptr_t last = 0;
    char dash = 0;
    fields >> std::hex >> first >> dash >> last;
    const std::size_t path = line.find('/');
    if (first <= address && address < last && path != std::string::npos) return line.substr(path);
  }
  Dl_info info{};
  const bool known = dladdr(reinterpret_cast<void*>(&own_binary), &info) != 0 && info.dli_fname;
  return known && info.dli_fname[0] == '/' ? fs::path(info.dli_fname) : fs::path();
}

void add_folder(const fs::path& folder, std::vector<fs::path>& files) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path extension = entry->path().extension();
    if (extension == ".so" || extension == ".dylib") found.push_back(entry->path());
  }
  std::sort(found.begin(), found.end());
  files.insert(files.end(), found.begin(), found.end());
}

/// The loader maps a library without looking at its size, and would crash on one that is cut off.
void check_whole([[maybe_unused]] const fs::path& path) {
#if __has_include(<link.h>)
  const InputFile file(path);
  ElfW(Ehdr) header{};
  if (file.size() >= sizeof(header)) file.read(0, writable_bytes_of(header));
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_phentsize != sizeof(ElfW(Phdr)))
    return;
  std::vector<ElfW(Phdr)> segments(header.e_phnum);
  file.read(header.e_phoff, writable_bytes_of(segments));
  for (const ElfW(Phdr) & segment : segments) {
    if (segment.p_offset + segment.p_filesz > file.size()) throw FormatError("the file is cut off");
  }
#endif
}

}  // namespace

std::vector<fs::path> listed_libraries() {
  std::vector<fs::path> files;
  std::istringstream listed(environment("ANYBIT_BACKEND_PLUGINS").value_or(""));
  for (std::string item; std::getline(listed, item, ':');) {
    if (item.empty()) continue;
    std::error_code error;
    const fs::path path = fs::absolute(item, error);
    if (fs::is_directory(path, error)) {
      add_folder(path, files);
    } else {
      files.push_back(path);
    }
  }
  return files;
}

std::vector<fs::path> installed_libraries() {
  std::vector<fs::path> files;
  if (const fs::path home = own_binary().parent_path(); !home.empty()) {
    add_folder(home.filename() == "bin" ? home.parent_path() / ANYBIT_LIBRARY_FOLDER / kFolder
                                        : home / kFolder,
               files);
  }
  return files;
}

const anybit_plugin& open_library(const fs::path& file) {
  std::error_code error;
  if (!fs::is_regular_file(file, error))
    throw FileError(fs::exists(file, error) ? "it is not a file" : "there is no such file");
  check_whole(file);
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw FileError(concat("it does not load: ", dlerror()));
  const auto open =
      reinterpret_cast<decltype(&anybit_plugin_open)>(dlsym(library, "anybit_plugin_open"));
  if (open == nullptr) throw FormatError("it is no plug-in: it does not export anybit_plugin_open");
  anybit_plugin_message message{};
  const anybit_plugin* table = open(ANYBIT_PLUGIN_ABI, &message);
  if (table == nullptr) throw Error(text_of(message));
  return *table;
}

}  // namespace anybit::plugin
