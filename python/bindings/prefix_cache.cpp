#include "anybit/runtime/prefix_cache.hpp"

#include <nanobind/stl/filesystem.h>

#include "bindings.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;

/// Another thread may hold the cache's lock for as long as a disk takes.
template <class Result>
Result without_gil(PrefixCache& cache, Result (PrefixCache::*method)()) {
  const nb::gil_scoped_release released;
  return (cache.*method)();
}

nb::list entries(PrefixCache& cache) {
  nb::list result;
  for (const PrefixCache::Entry& entry : without_gil(cache, &PrefixCache::list)) {
    nb::dict fields;
    fields["model"] = to_text(entry.label);
    fields["on_disk"] = entry.on_disk;
    fields["tokens"] = entry.tokens;
    fields["bytes"] = entry.bytes;
    fields["last_used"] = entry.last_used;
    result.append(fields);
  }
  return result;
}

nb::list notes(PrefixCache& cache) {
  nb::list result;
  for (const std::string& note : without_gil(cache, &PrefixCache::take_notes))
    result.append(to_text(note));
  return result;
}

}  // namespace

void bind_prefix_cache(nb::module_& module) {
  const PrefixCacheOptions defaults;
  nb::class_<PrefixCache>(
      module, "PrefixCache",
      "What models have computed for prompts: in memory, and with a `folder` also on disk. "
      "Models, threads and, on disk, processes can share one.")
      .def(
          "__init__",
          [](PrefixCache* self, nb::handle folder, nb::handle memory_bytes, nb::handle disk_bytes) {
            new (self) PrefixCache({expect_count(memory_bytes, "memory_bytes"),
                                    folder.is_none() ? "" : expect_path(folder, "folder"),
                                    expect_count(disk_bytes, "disk_bytes")});
          },
          "folder"_a = nb::none(), nb::kw_only(), "memory_bytes"_a.none() = defaults.memory_bytes,
          "disk_bytes"_a.none() = defaults.disk_bytes)
      .def("entries", entries, "What each model has in each tier, the most recently used first.")
      .def("clear", &PrefixCache::clear, ReleaseGil(), "Remove everything.")
      .def("check_folder", &PrefixCache::check_folder, ReleaseGil(),
           "Try now whether the folder can be written, and leave a note if not.")
      .def("take_notes", notes,
           "What has gone wrong since the last call. It never costs an answer.");
  module.def("default_cache_folder", default_cache_folder,
             "The folder of the command line's cache.");
}

}  // namespace anybit::python
