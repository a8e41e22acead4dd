#pragma once

#include "bindings/python.h"
#include "collective/communicator.h"

namespace allrail {

// The instance layout of allrail._core.NativeMesh, and of its subclass NativeGroup, which adds the
// collectives.
struct NativeGroup {
  Mesh& get_mesh() const { return get_started(mesh); }
  Communicator& get_communicator() const { return get_started(communicator); }

  template <class Part>
  Part& get_started(Part* part) const {
    if (part == nullptr) throw Error({.message = "the group has not started"});
    if (is_inherited_by_fork)
      throw Error({.message = "the group belongs to the process that this one was forked from"});
    return *part;
  }

  PyObject object_header;
  Mesh* mesh;                  // Owned.
  Communicator* communicator;  // Owned. Null in a NativeMesh.
  int gpu_index;
  bool is_inherited_by_fork;
  bool failure_reported;
  bool defers_signals;  // Python's signal handlers run after a call returns, not while it waits.
};

// Accepts both types.
NativeGroup& as_native_group(py::handle object);

// The collectives, as CPython methods. pybind11's dispatch would double the time of a small call.
PyMethodDef* get_native_group_methods();

void bind_async_transfers(py::module_& module);

}  // namespace allrail
