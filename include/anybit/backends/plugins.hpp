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

/// Keeps the result of a plug-in's whole check, for this device, driver and build: how many times
/// as fast as the CPU it was, or 0 if it failed. Above 1, it is the default in later processes.
/// Gives whether that could be written. Not API.
bool remember_speed(const Backend& backend, double ratio);
/// The plug-ins that have found a GPU but have not been checked on it, while the CPU is the
/// default. Each is given once for a device, a driver and a build. Not API.
std::vector<std::string> take_unchecked_gpus();

}  // namespace anybit
#pragma GCC visibility pop
