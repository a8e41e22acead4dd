// Declarations and helpers shared by the binding files.
#pragma once

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <string_view>

#include "base/error.h"
#include "link/link.h"

namespace allrail {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Owns a link for Python until a group takes it. Resetting the holder destroys the link at once.
// A rail that starts down has only `reconnect`.
struct LinkHolder {
  Link& get_link() const {
    if (!link) throw_argument_error("the link is closed");
    return *link;
  }

  std::unique_ptr<Link> link;
  ReconnectFunction reconnect{};
};

// Takes ownership of a new reference from the C API. Throws the pending Python error if it is null.
inline py::object steal_or_throw(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// The returned reference is never released.
inline PyObject* intern_string(const char* text) { return PyUnicode_InternFromString(text); }

inline py::object decode_utf8(std::string_view text) {
  return steal_or_throw(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

// Does not use an RAII guard: a daemon thread that acquires the GIL during interpreter exit is
// unwound, which must not happen inside a destructor.
template <class Function>
void run_without_gil(Function function) {
  PyThreadState* thread_state = PyEval_SaveThread();
  try {
    function();
  } catch (const std::exception&) {
    PyEval_RestoreThread(thread_state);
    throw;
  }
  PyEval_RestoreThread(thread_state);
}

// Returns a new exception of the allrail.errors class that corresponds to `failure.kind`.
py::object make_exception(const Failure& failure, int rank);
void raise_exception(const py::object& exception);

void bind_errors();
void bind_links(py::module_& module);
void bind_verbs(py::module_& module);
void bind_bulk(py::module_& module);
void bind_codec(py::module_& module);
void bind_gpu(py::module_& module);
void bind_communicator(py::module_& module);

}  // namespace allrail
