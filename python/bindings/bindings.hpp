// The `anybit._core` module, one function per part. anybit/_core.pyi gives its types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include <string>

#include "anybit/core/error.hpp"

namespace anybit::python {

namespace nb = nanobind;

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

/// For text that may quote a path, or come from a plug-in, and so need not be UTF-8.
inline nb::object to_text(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

/// An argument that users give directly. If it will not do, the error names it and what it must be,
/// where nanobind's would show the binding's signature.
template <class T>
T expect(nb::handle value, const char* name, const char* needs) {
  T result;
  if (nb::try_cast(value, result)) return result;
  const auto shown = nb::cast<std::string>(nb::module_::import_("reprlib").attr("repr")(value));
  throw InvalidArgument(std::string(name) + " is " + shown + ", but must be " + needs);
}

inline std::size_t expect_count(nb::handle value, const char* name) {
  return expect<std::size_t>(value, name, "a whole number, 0 or more");
}

/// With a leading `~` replaced.
inline std::filesystem::path expect_path(nb::handle value, const char* name) {
  const auto path = expect<std::filesystem::path>(value, name, "a path");
  return nb::cast<std::filesystem::path>(nb::module_::import_("os.path").attr("expanduser")(path));
}

void bind_runtime(nb::module_& module);
void bind_backends(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_prefix_cache(nb::module_& module);
void bind_llm(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_train(nb::module_& module);
void bind_requests(nb::module_& module);

}  // namespace anybit::python
