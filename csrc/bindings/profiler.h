// Ranges for torch.profiler and NVTX around a group's calls. Requires the GIL.
#pragma once

#include "bindings/parameters.h"

namespace allrail {

// Whether torch.profiler is recording or an NVTX tool is attached.
extern bool is_profiling;

using FastcallFunction = PyObject* (*)(PyObject * self, PyObject* const* values,
                                       Py_ssize_t positional_count, PyObject* keyword_names);

// Calls `method` inside the range "allrail::<name>".
PyObject* call_in_profiler_range(const char* name, FastcallFunction method, PyObject* self,
                                 const CallArguments& arguments);

void bind_profiler(py::module_& module);

}  // namespace allrail
