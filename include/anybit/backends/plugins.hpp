// The plug-ins of this process. anybit/plugin.h is the other side: how to write one.
//
// Those that ANYBIT_BACKEND_PLUGINS names and those in the install's own folder are loaded when
// they are first needed. One that fails to load harms nothing else.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "anybit/runtime/backend.hpp"

#pragma GCC visibility push(default)
namespace anybit {

struct PluginStatus {
  std::filesystem::path path;
  /// The backend's name; if it failed, the name that its file suggests.
  std::string name;
  /// Why it is not available. Empty if it is.
  std::string failure;
  /// Set if it started, even if its name was taken.
  std::shared_ptr<Backend> backend;
};

/// Every plug-in that was tried, in that order.
std::vector<PluginStatus> plugins();

/// Adds a plug-in to `platform_registry()`, and gives its backend. It becomes the default if it has
/// the best accelerator. Loading a file again gives the same backend. Throws an Error that says why
/// it is not available.
std::shared_ptr<Backend> load_plugin(const std::filesystem::path& file);
/// The same, but a failure is in the status.
PluginStatus try_plugin(const std::filesystem::path& file);

}  // namespace anybit
#pragma GCC visibility pop
