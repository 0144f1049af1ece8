// headrace._core, which is private to the package. _core.pyi gives its types.
#include <nanobind/nanobind.h>

#include <cstring>
#include <exception>

#include "headrace/error.h"
#include "isa/limits.h"
#include "job.h"

namespace headrace::python {
namespace {

template <class Error>
void translate(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a path or a damaged file, so it need not be UTF-8.
    const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "backslashreplace"));
    PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
  }
}

template <class Error>
void bind_error(nb::module_& module, const char* qualified_name, const char* doc, PyObject* base) {
  PyObject* type = PyErr_NewExceptionWithDoc(qualified_name, doc, base, nullptr);
  module.attr(std::strchr(qualified_name, '.') + 1) = nb::handle(type);
  // Nor may a path's control characters reach a terminal through a traceback.
  nb::handle(type).attr("__str__") = nb::cpp_function(
      [](nb::handle self) {
        const nb::object plain = nb::handle(PyExc_BaseException).attr("__str__")(self);
        return nb::module_::import_("headrace._printable").attr("printable")(plain);
      },
      nb::is_method());
  nb::register_exception_translator(translate<Error>, type);
}

void bind(nb::module_& module) {
  // Python need not free what its globals hold at exit, and a user can do nothing about that.
  nb::set_leak_warnings(false);
  module.attr("__version__") = HEADRACE_VERSION;
  module.attr("max_cores") = kMaxCores;
  bind_error<InputError>(module, "headrace.InputError", "A file, option or request is at fault.",
                         PyExc_ValueError);
  bind_error<DeviceError>(module, "headrace.DeviceError", "A valid request failed while it ran.",
                          PyExc_RuntimeError);
  bind_job(module);
  bind_options(module);
  bind_llm(module);
  bind_service(module);
  bind_program(module);
  bind_graph(module);
  bind_operators(module);
  bind_bench(module);
  bind_trace(module);
}

}  // namespace
}  // namespace headrace::python

NB_MODULE(_core, module) { headrace::python::bind(module); }
