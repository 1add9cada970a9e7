#pragma once

#include <unistd.h>

#include <mutex>
#include <string>

#include "anybit/core/error.hpp"
#include "anybit/plugin.h"
#include "core/child_safe_mutex.hpp"

namespace anybit::plugin {

/// A message as one line of text, whether or not the plug-in ended it.
std::string text_of(anybit_plugin_message& message);

/// A plug-in's table, and the rules for calling it: one call at a time, and failures are thrown.
class Connection {
 public:
  /// Takes the part of `table` that both sides know. Throws if it is not complete.
  explicit Connection(const anybit_plugin& table);

  const anybit_plugin& table() const { return table_; }

  /// For the functions that give a status and take a message last.
  template <class Function, class... Args>
  void call(const char* what, Function anybit_plugin::* function, Args... args) {
    if (forked()) throw_forked(what);
    anybit_plugin_message message;
    message.text[0] = '\0';
    const int status = call_plain(function, args..., &message);
    if (status != ANYBIT_PLUGIN_OK) throw_failure(what, status, message);
  }

  template <class Function, class... Args>
  auto call_plain(Function anybit_plugin::* function, Args... args) {
    const std::lock_guard lock(mutex_);
    return (table_.*function)(table_.context, args...);
  }

  /// For the optional functions that cannot fail.
  template <class Function, class... Args>
  void notify(Function anybit_plugin::* function, Args... args) noexcept {
    if (table_.*function != nullptr && !forked()) call_plain(function, args...);
  }

  /// A driver's threads and handles do not come along into a child process, where calls would hang.
  bool forked() const { return table_.allocate != nullptr && getpid() != process_; }
  [[noreturn]] void throw_forked(std::string_view what) const;

 private:
  [[noreturn]] void throw_failure(const char* what, int status,
                                  anybit_plugin_message& message) const;

  anybit_plugin table_{};
  ChildSafeMutex mutex_;
  pid_t process_ = getpid();
};

}  // namespace anybit::plugin
