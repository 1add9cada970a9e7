#include <string>

#include "anybit/anybit.hpp"
#include "bindings.hpp"

namespace anybit::python {
namespace {

/// Each error is also the built-in exception that a Python programmer would catch for it.
template <class Exception>
nb::object bind_error(nb::module_& module, const char* name, const char* doc, nb::handle bases) {
  const std::string qualified = std::string("anybit.") + name;
  const nb::object type =
      nb::steal(PyErr_NewExceptionWithDoc(qualified.c_str(), doc, bases.ptr(), nullptr));
  module.attr(name) = type;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Exception& error) {
          PyErr_SetObject(static_cast<PyObject*>(python_type), to_text(error.what()).ptr());
        }
      },
      type.inc_ref().ptr());
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::object base =
      bind_error<Error>(module, "Error", "The base of anybit's errors.", PyExc_Exception);
  const auto also = [&](PyObject* builtin) { return nb::make_tuple(base, nb::handle(builtin)); };
  bind_error<InvalidArgument>(module, "InvalidArgument", "A value cannot be used.",
                              also(PyExc_ValueError));
  bind_error<Unsupported>(module, "Unsupported", "anybit does not implement this.",
                          also(PyExc_NotImplementedError));
  bind_error<OutOfMemory>(module, "OutOfMemory", "An allocation was refused.",
                          also(PyExc_MemoryError));
  bind_error<FileError>(module, "FileError", "A file cannot be read.", also(PyExc_OSError));
  bind_error<FormatError>(module, "FormatError", "A file's contents are damaged.",
                          also(PyExc_ValueError));
}

}  // namespace
}  // namespace anybit::python

NB_MODULE(_core, module) {
  using namespace anybit::python;
  nb::set_leak_warnings(false);  // Daemon threads may still hold objects at exit.
  module.attr("__version__") = std::string(anybit::version()).c_str();
  bind_errors(module);
  bind_runtime(module);
  bind_backends(module);
  bind_ops(module);
  bind_prefix_cache(module);
  bind_llm(module);
  bind_quantize(module);
  bind_train(module);
  bind_requests(module);
}
