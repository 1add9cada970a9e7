// Memory and threads.
#include "anybit/core/memory.hpp"
#include "anybit/core/parallel.hpp"
#include "bindings.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;

template <std::size_t (*kSet)(std::size_t)>
std::size_t set_limit(nb::handle limit) {
  const std::size_t bytes = expect_count(limit, "limit");
  const nb::gil_scoped_release released;
  return kSet(bytes);
}

void bind_memory(nb::module_& module) {
  module.def("get_active_memory", get_active_memory,
             "Bytes held by live tensors. Mapped files do not count.");
  module.def("get_cache_memory", get_cache_memory, "Bytes that were freed and are kept for reuse.");
  module.def("get_peak_memory", get_peak_memory,
             "The most active bytes since the start or the last reset.");
  module.def("reset_peak_memory", reset_peak_memory,
             "Set the peak to the memory that is active now.");
  module.def("clear_cache", clear_cache,
             "Return freed buffers to the operating system. A `PrefixCache` is not touched.");
  module.def("get_memory_limit", get_memory_limit, "The limit on active plus cached bytes.");
  module.def("set_memory_limit", set_limit<set_memory_limit>, "limit"_a.none(),
             "Limit active plus cached bytes, and return the previous limit.");
  module.def("set_cache_limit", set_limit<set_cache_limit>, "limit"_a.none(),
             "Limit the freed bytes that are kept for reuse, and return the previous limit.");
  module.def("set_wired_limit", set_limit<set_wired_limit>, "limit"_a.none(),
             "Lock up to this many bytes of weights in RAM, and return the previous limit.");
  module.def("get_wired_memory", get_wired_memory, "Bytes of weights that really are locked.");
  module.def("get_mapped_memory", get_mapped_memory,
             "The size of the mapped files, resident or not.");
}

nb::dict memory_by_device() {
  nb::dict devices;
  for (const auto& [owner, figures, limit] : get_memory_by_device()) {
    nb::dict memory;
    memory["active"] = figures.active;
    memory["cache"] = figures.cached;
    memory["peak"] = figures.peak;
    memory["limit"] = limit;
    devices[to_text(owner)] = memory;
  }
  return devices;
}

nb::dict copied_bytes() {
  const CopiedBytes copied = get_copied_bytes();
  nb::dict result;
  result["to_device"] = copied.to_device;
  result["to_host"] = copied.to_host;
  return result;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  bind_memory(module);
  module.def("get_memory_by_device", memory_by_device,
             "Active, cached and peak bytes, and the limit, of `cpu` and of each device.");
  module.def("get_copied_bytes", copied_bytes,
             "The bytes that have been copied `to_device` and `to_host` in this process.");
  module.def("get_num_threads", get_num_threads,
             "How many threads an op uses. On PyTorch tensors, PyTorch's own setting counts.");
  module.def(
      "set_num_threads",
      [](nb::handle threads) {
        set_num_threads(expect<int>(threads, "threads", "a whole number"));
      },
      "threads"_a.none(),
      "Set how many threads an op uses; 0 restores the default. Results do not depend on it.");
}

}  // namespace anybit::python
