#include "bindings/profiler.h"

#include <bit>

namespace allrail {

bool is_profiling = false;

namespace {

// Looking up torch's flag in every call would add several percent to a small one. So a dict watcher
// finds the module when it is imported, and then mirrors each assignment to the flag.
constexpr const char* kTorchProfilerModule = "torch.autograd.profiler";
constexpr const char* kTorchProfilerFlag = "_is_profiler_enabled";
int dict_watcher_id = -1;
bool is_torch_profiling = false;

int (*push_nvtx_range)(const char* name) = nullptr;
int (*pop_nvtx_range)() = nullptr;

void set_torch_profiling(bool is_enabled) {
  is_torch_profiling = is_enabled;
  is_profiling = is_enabled || push_nvtx_range != nullptr;
}

void watch_torch_profiler(PyObject* module) {
  if (module == nullptr || !PyModule_Check(module)) return;
  PyDict_Watch(dict_watcher_id, PyModule_GetDict(module));
  set_torch_profiling(PyDict_GetItemString(PyModule_GetDict(module), kTorchProfilerFlag) ==
                      Py_True);
}

int handle_dict_event(PyDict_WatchEvent /*event*/, PyObject* /*dict*/, PyObject* key,
                      PyObject* new_value) {
  if (key == nullptr || !PyUnicode_Check(key)) return 0;
  if (PyUnicode_CompareWithASCIIString(key, kTorchProfilerModule) == 0)
    watch_torch_profiler(new_value);
  if (PyUnicode_CompareWithASCIIString(key, kTorchProfilerFlag) == 0)
    set_torch_profiling(new_value == Py_True);
  return 0;
}

// Returns a new reference, or null. A failure of the profiler must not fail the call, since the
// peers wait for it.
PyObject* enter_torch_range(const std::string& name, const CallArguments& arguments) {
  try {
    py::list inputs;  // For `record_shapes`.
    if (arguments.positional_count != 0 &&
        py::isinstance(arguments.values[0], py::module_::import("torch").attr("Tensor")))
      inputs.append(py::handle(arguments.values[0]));
    py::object range =
        py::module_::import("torch._C._profiler").attr("_RecordFunctionFast")(name, inputs);
    range.attr("__enter__")();
    return range.release().ptr();
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable(name.c_str());
    return nullptr;
  }
}

void exit_torch_range(PyObject* range) {
  PyObject* call_error = PyErr_GetRaisedException();
  Py_XDECREF(PyObject_CallMethod(range, "__exit__", "OOO", Py_None, Py_None, Py_None));
  Py_DECREF(range);
  PyErr_SetRaisedException(call_error);
}

}  // namespace

// As in `run_without_gil`, no destructor uses Python.
PyObject* call_in_profiler_range(const char* name, FastcallFunction method, PyObject* self,
                                 const CallArguments& arguments) {
  const std::string range_name = std::string("allrail::") + name;
  PyObject* torch_range = is_torch_profiling ? enter_torch_range(range_name, arguments) : nullptr;
  if (push_nvtx_range != nullptr) push_nvtx_range(range_name.c_str());
  PyObject* result =
      method(self, arguments.values, static_cast<Py_ssize_t>(arguments.positional_count),
             arguments.keyword_names);
  if (pop_nvtx_range != nullptr) pop_nvtx_range();
  if (torch_range != nullptr) exit_torch_range(torch_range);
  return result;
}

void bind_profiler(py::module_& module) {
  module.def("enable_nvtx", [](uintptr_t push_address, uintptr_t pop_address) {
    push_nvtx_range = std::bit_cast<decltype(push_nvtx_range)>(push_address);
    pop_nvtx_range = std::bit_cast<decltype(pop_nvtx_range)>(pop_address);
    is_profiling = true;
  });
  dict_watcher_id = PyDict_AddWatcher(handle_dict_event);
  // Other extensions may hold all of CPython's watcher ids. torch then records no ranges.
  if (dict_watcher_id < 0) return PyErr_Clear();
  PyDict_Watch(dict_watcher_id, PyImport_GetModuleDict());
  watch_torch_profiler(PyDict_GetItemString(PyImport_GetModuleDict(), kTorchProfilerModule));
}

}  // namespace allrail
