// The backends that are part of the library. `platform_registry()` already holds them; these
// functions are for building another registry or checking one instruction set.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "anybit/runtime/backend.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// Every tensor op in plain scalar C++ on one thread: the specification that others are held to.
std::shared_ptr<Backend> make_reference_backend();

/// The instruction sets that this build has and this CPU runs, best first.
std::vector<std::string> cpu_targets();

/// The SIMD, threaded backend on one of `cpu_targets()`. By default, on ANYBIT_CPU_TARGET if that
/// is set, else on the best.
std::shared_ptr<Backend> make_cpu_backend(std::string_view target = {});

/// Per second, on `get_num_threads()` threads and the default instruction set.
struct CpuLimits {
  double bytes_read;
  double float_multiply_adds;
  /// Of 16-bit integers, which `fast` uses.
  double integer_multiply_adds;
  /// Of bytes, which `fastest` uses; or the same, where it does not.
  double byte_multiply_adds = 0;
};

/// Takes about a second, and 512 MiB.
CpuLimits measure_cpu_limits();

}  // namespace anybit
#pragma GCC visibility pop
