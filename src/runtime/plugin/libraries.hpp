// Finding and opening the shared libraries that plug-ins are.
#pragma once

#include <filesystem>
#include <vector>

#include "anybit/plugin.h"

namespace anybit::plugin {

/// Those that ANYBIT_BACKEND_PLUGINS names, in its order.
std::vector<std::filesystem::path> listed_libraries();
/// Those in the install's own folder. It never looks in the working directory.
std::vector<std::filesystem::path> installed_libraries();

/// Loads a library for good and starts its plug-in. Throws an Error that says why not.
const anybit_plugin& open_library(const std::filesystem::path& file);

}  // namespace anybit::plugin
