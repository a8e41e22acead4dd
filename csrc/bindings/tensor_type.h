#pragma once

#include "bindings/python.h"

namespace allrail {

// What Operand needs to know about a Python type that has DLPack's C interface. Needs the GIL.
struct TensorType {
  // `api` is the type's `__dlpack_c_exchange_api__`.
  static TensorType classify(PyTypeObject* type, PyObject* api);

  bool is_torch = false;
  // Whether it exports as torch.Tensor does: never read-only, so DLPack's flags need not be read.
  bool is_always_writable = false;
  // Whether it has its own `__torch_dispatch__`, so that its memory need not hold its values.
  bool overrides_dispatch = false;
};

// Both functions require a tensor whose TensorType has `is_torch` set.
// Whether `tensor` is a lazily negated or conjugated view, which DLPack does not show.
bool is_lazy_view(py::handle tensor);
// Returns a torch.Tensor view of a subclass. torch's read-only wrapper raises from every method,
// but the view does not.
py::object view_as_plain_tensor(py::handle tensor);

}  // namespace allrail
