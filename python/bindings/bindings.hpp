// The `anybit._core` module, one function per part. anybit/_core.pyi gives its types.
#pragma once

#include <nanobind/nanobind.h>

namespace anybit::python {

namespace nb = nanobind;

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

void bind_runtime(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_llm(nb::module_& module);

}  // namespace anybit::python
