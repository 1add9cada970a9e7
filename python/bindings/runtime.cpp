// Memory, threads and backends.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "anybit/anybit.hpp"
#include "bindings.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;

void bind_memory(nb::module_& module) {
  module.def("get_active_memory", get_active_memory,
             "Bytes held by live tensors. Mapped files do not count.");
  module.def("get_cache_memory", get_cache_memory, "Bytes that were freed and are kept for reuse.");
  module.def("get_peak_memory", get_peak_memory,
             "The most active bytes since the start or the last reset.");
  module.def("reset_peak_memory", reset_peak_memory,
             "Set the peak to the memory that is active now.");
  module.def("clear_cache", clear_cache, "Return the cached buffers to the operating system.");
  module.def("get_memory_limit", get_memory_limit, "The limit on active plus cached bytes.");
  module.def("set_memory_limit", set_memory_limit, "limit"_a,
             "Limit active plus cached bytes, and return the previous limit.");
  module.def("set_cache_limit", set_cache_limit, "limit"_a,
             "Limit cached bytes, and return the previous limit.");
  module.def("set_wired_limit", set_wired_limit, "limit"_a, ReleaseGil(),
             "Lock up to this many bytes of weights in RAM, and return the previous limit.");
  module.def("get_wired_memory", get_wired_memory, "Bytes of weights that really are locked.");
  module.def("get_mapped_memory", get_mapped_memory,
             "The size of the mapped files, resident or not.");
}

nb::dict describe(const std::string& name, const std::string& runtime, BackendCapabilities can) {
  nb::dict backend;
  backend["name"] = name;
  backend["runtime"] = runtime;
  backend["default"] = name == default_registry().entries().front().backend->name();
  backend["tensor"] = can.tensor;
  backend["token"] = can.token;
  backend["cache"] = can.cache;
  backend["portable_state"] = can.portable_state;
  return backend;
}

nb::list backends() {
  nb::list result;
  for (const auto& [backend, priority] : platform_registry().entries()) {
    result.append(describe(backend->name(), backend->runtime(), backend->capabilities()));
  }
  // There is one of these for each loaded model.
  result.append(
      describe("llm", "llm (" + llm::supported_architectures() + ")", llm::kTokenCapabilities));
  return result;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  bind_memory(module);
  module.def("get_num_threads", get_num_threads, "How many threads an op uses.");
  module.def(
      "set_num_threads", set_num_threads, "threads"_a,
      "Set how many threads an op uses; 0 restores the default. Results do not depend on it.");
  module.def("cpu_targets", cpu_targets, "The instruction sets that this CPU runs, best first.");
  module.def("backends", backends, "The backends of this platform, best first.");
}

}  // namespace anybit::python
