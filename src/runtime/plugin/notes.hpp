// What has been measured on this machine about one build of a plug-in. It is a file in the cache's
// folder `devices`, with a line for each number. Losing it costs only the time to measure again.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "anybit/plugin.h"

namespace anybit::plugin {

class Notes {
 public:
  /// Reads those of the plug-in in this file, without loading it.
  explicit Notes(const std::filesystem::path& library);
  Notes(const Notes&) = delete;
  Notes& operator=(const Notes&) = delete;

  /// From now on, keys are those of the device and the driver that the plug-in has found. The
  /// plug-in gets to use the notes too, so they must never be destroyed.
  void attach(const anybit_plugin& table);

  std::optional<std::int64_t> recall(const std::string& key) const;
  /// The largest of any device.
  std::optional<std::int64_t> recall_any(const std::string& key) const;
  /// Gives whether it could be written. This process knows it either way.
  bool remember(const std::string& key, std::int64_t value);

 private:
  std::filesystem::path file_;
  std::string device_ = "none";
  mutable std::mutex mutex_;
  /// By key and device.
  std::map<std::string, std::map<std::string, std::int64_t>> values_;
  anybit_plugin_notes table_{};
};

}  // namespace anybit::plugin
