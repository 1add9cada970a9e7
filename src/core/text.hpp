// Building error messages, and reading names and settings.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <locale>
#include <new>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "anybit/core/error.hpp"

namespace anybit {

/// The parts, as `operator<<` writes them.
template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  if (out.bad()) throw std::bad_alloc();  // A stream swallows it, and cuts the text short.
  return out.str();
}

template <class Range>
std::string join(const Range& items) {
  std::string result;
  for (const auto& item : items) result += concat(result.empty() ? "" : ", ", item);
  return result;
}

inline bool equal_ignoring_case(std::string_view a, std::string_view b) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : int{c}; };
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [&](char x, char y) { return lower(x) == lower(y); });
}

/// The one of `choices` whose `to_string` is `name`, in any letter case.
template <class Enum, class Choices = std::initializer_list<Enum>>
Enum parse_choice(std::string_view what, std::string_view name, const Choices& choices) {
  std::string valid;
  for (const Enum choice : choices) {
    if (equal_ignoring_case(name, to_string(choice))) return choice;
    valid += concat(valid.empty() ? "" : ", ", to_string(choice));
  }
  throw InvalidArgument(concat(what, " is '", name, "', but must be one of: ", valid));
}

/// An environment variable. An empty one counts as not set.
inline std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace anybit
