#pragma once

#include "bindings/parameters.h"
#include "bindings/python_caller.h"

namespace allrail {

py::object dispatch_tokens(Communicator& group, PythonCaller& caller,
                           const CallArguments& arguments);
py::object combine_tokens(Communicator& group, PythonCaller& caller,
                          const CallArguments& arguments);
void bind_dispatched_tokens(py::module_& module);

}  // namespace allrail
