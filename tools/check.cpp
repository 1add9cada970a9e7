// anybit-check: `anybit check` for those who have no Python.
#include <charconv>
#include <iostream>
#include <span>
#include <string_view>

#include "anybit/check.hpp"

namespace {

constexpr std::string_view kUsage =
    "usage: anybit-check [BACKEND_OR_PATH] [--op NAME]... [--seed N] [--time]\n"
    "       anybit-check --list\n";

int run(std::span<char*> arguments) {
  std::string_view backend;
  anybit::ConformanceOptions options;
  bool time = false;
  bool understood = true;
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    const std::string_view word = arguments[i];
    const bool has_value = i + 1 < arguments.size();
    if (word == "--help" || word == "-h") return std::cout << kUsage, 0;
    if (word == "--list") return std::cout << anybit::describe_ops() << '\n', 0;
    if (word == "--time") {
      time = true;
    } else if (word == "--op" && has_value) {
      options.ops.emplace_back(arguments[++i]);
    } else if (word == "--seed" && has_value) {
      const std::string_view digits = arguments[++i];
      const auto [end, error] = std::from_chars(digits.begin(), digits.end(), options.seed);
      understood = understood && error == std::errc() && end == digits.end();
    } else {
      understood = understood && backend.empty() && !word.starts_with('-');
      backend = word;
    }
  }
  if (!understood) return std::cerr << kUsage, 2;

  const anybit::CheckReport report =
      anybit::check_backend(backend.empty() ? "cpu" : backend, options, time);
  std::cout << to_string(report) << '\n';
  return report.ok() ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run({argv, static_cast<std::size_t>(argc)});
  } catch (const std::exception& error) {
    std::cerr << "anybit-check: error: " << error.what() << '\n';
    return 1;
  }
}
