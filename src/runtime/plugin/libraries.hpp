// Finding and opening the shared libraries that plug-ins are.
#pragma once

#include <filesystem>
#include <vector>

#include "anybit/plugin.h"

namespace anybit::plugin {

/// What ANYBIT_BACKEND_PLUGINS names, and then what is in the install's own folder. A folder stands
/// for its libraries, in alphabetical order. The paths are absolute, and need not exist.
std::vector<std::filesystem::path> find_libraries();

/// Loads a library for good and starts its plug-in. Throws an Error that says why not.
const anybit_plugin& open_library(const std::filesystem::path& file);

}  // namespace anybit::plugin
