// What `anybit check` does: the conformance kit on a backend of this platform, or on a plug-in
// file.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "anybit/runtime/conformance.hpp"

#pragma GCC visibility push(default)
namespace anybit {

struct Timing {
  std::string work;
  /// Medians, for one product whose weights are packed or on the device already.
  double seconds;
  double cpu_seconds;
};

struct CheckReport {
  std::string backend;
  std::string runtime;
  std::vector<OpConformance> ops;
  std::vector<Timing> timings;
  /// A sentence on whether a GPU has earned the default, or the CPU gives the recorded bits.
  std::string verdict;

  /// No case failed, and at least one ran.
  bool ok() const;
};

/// A path is what has a slash or a dot. With `time`, the large products that
/// it supports are also timed beside `cpu`, unless a case has failed. A GPU's check of all ops is
/// always timed, and its result is remembered: a GPU that passes and is faster becomes the default.
/// `cpu` is also held to the digests that every CPU must give, which count as the op "digests".
CheckReport check_backend(std::string_view name_or_path, const ConformanceOptions& options = {},
                          bool time = false);

/// A table with a line for each op, and then the failures.
std::string to_string(const CheckReport& report);

/// A line for each tensor op, with its inputs and the attributes that a plug-in gets.
std::string describe_ops();

}  // namespace anybit
#pragma GCC visibility pop
