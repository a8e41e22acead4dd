#include "bindings/tensor_type.h"

#include <cstring>
#include <optional>

namespace allrail {
namespace {

// Null until a tensor is seen after torch was imported. torch is never unloaded.
PyTypeObject* torch_tensor_type = nullptr;

void find_torch() {
  const py::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!torch || !py::hasattr(torch, "Tensor")) return;
  torch_tensor_type =
      reinterpret_cast<PyTypeObject*>(py::object(torch.attr("Tensor")).release().ptr());
}

template <class Word>
Word load_word(const void* object, size_t offset) {
  Word word;
  std::memcpy(static_cast<void*>(&word), static_cast<const std::byte*>(object) + offset,
              sizeof word);
  return word;
}

std::optional<size_t> find_word(const void* object, size_t size, uint64_t expected) {
  for (size_t offset = 0; offset + sizeof expected <= size; offset += sizeof expected) {
    if (load_word<uint64_t>(object, offset) == expected) return offset;
  }
  return std::nullopt;
}

// Where a tensor keeps the dispatch keys that mark a lazy view. Tensor.is_neg() would release the
// GIL and add half to the time of a small collective. The offsets differ between releases, so they
// are found by searching one tensor for the values that torch itself reports.
struct DispatchKeyLocation {
  static std::optional<DispatchKeyLocation> find(py::handle tensor) {
    constexpr size_t kMaxTensorImplSize = 208;  // TensorImpl.h asserts this.
    const py::object torch = py::module_::import("torch._C");
    const auto get_bits = [](py::handle keys) { return keys.attr("raw_repr")().cast<uint64_t>(); };
    const auto impl_offset =
        find_word(tensor.ptr(), static_cast<size_t>(torch_tensor_type->tp_basicsize),
                  tensor.attr("_cdata").cast<uint64_t>());
    if (!impl_offset) return std::nullopt;
    const auto keys_offset =
        find_word(load_word<const void*>(tensor.ptr(), *impl_offset), kMaxTensorImplSize,
                  get_bits(torch.attr("_dispatch_keys")(tensor)));
    if (!keys_offset) return std::nullopt;
    uint64_t lazy_bits = 0;
    for (const char* name : {"Negative", "Conjugate"})
      lazy_bits |= get_bits(torch.attr("DispatchKeySet")(torch.attr("DispatchKey").attr(name)));
    return DispatchKeyLocation{*impl_offset, *keys_offset, lazy_bits};
  }

  size_t impl_offset;  // Offset of the TensorImpl pointer in the Python object.
  size_t keys_offset;  // Offset of the DispatchKeySet in the TensorImpl.
  uint64_t lazy_bits;
};

}  // namespace

TensorType TensorType::classify(PyTypeObject* type, PyObject* api) {
  if (torch_tensor_type == nullptr) find_torch();
  if (type == torch_tensor_type) return {.is_torch = true, .is_always_writable = true};
  if (torch_tensor_type == nullptr || PyType_IsSubtype(type, torch_tensor_type) == 0) return {};
  static PyObject* const api_name = intern_string("__dlpack_c_exchange_api__");
  static PyObject* const dispatch_name = intern_string("__torch_dispatch__");
  return {.is_torch = true,
          .is_always_writable = api == _PyType_Lookup(torch_tensor_type, api_name),
          .overrides_dispatch = _PyType_Lookup(type, dispatch_name) !=
                                _PyType_Lookup(torch_tensor_type, dispatch_name)};
}

py::object view_as_plain_tensor(py::handle tensor) {
  const py::handle type(reinterpret_cast<PyObject*>(torch_tensor_type));
  return type.attr("as_subclass")(tensor, type);
}

bool is_lazy_view(py::handle tensor) {
  // Guarded by the GIL. A static initializer could deadlock, since `find` may release the GIL.
  static std::optional<DispatchKeyLocation> location;
  static bool has_searched = false;
  if (!std::exchange(has_searched, true)) location = DispatchKeyLocation::find(tensor);
  if (!location)
    return tensor.attr("is_neg")().cast<bool>() || tensor.attr("is_conj")().cast<bool>();
  const auto* impl = load_word<const void*>(tensor.ptr(), location->impl_offset);
  return (load_word<uint64_t>(impl, location->keys_offset) & location->lazy_bits) != 0;
}

}  // namespace allrail
