// The `anybit._core` module, one function per part. anybit/_core.pyi gives its types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>

#include <string>

namespace anybit::python {

namespace nb = nanobind;

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

/// For text that may quote a path, or come from a plug-in, and so need not be UTF-8.
inline nb::object to_text(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

/// With a leading `~` replaced. Needs the GIL.
inline std::filesystem::path expand(const std::filesystem::path& path) {
  return nb::cast<std::filesystem::path>(nb::module_::import_("os.path").attr("expanduser")(path));
}

void bind_runtime(nb::module_& module);
void bind_backends(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_prefix_cache(nb::module_& module);
void bind_llm(nb::module_& module);

}  // namespace anybit::python
