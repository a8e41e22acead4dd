#include "bindings/operand.h"

#include <dlpack/dlpack.h>
#include <pybind11/numpy.h>

#include "base/memory.h"
#include "bindings/tensor_type.h"

namespace allrail {
namespace {

std::string get_dlpack_name(DLDataType type) {
  static constexpr auto kFamilies = std::to_array<std::string_view>(
      {"int", "uint", "float", "handle", "bfloat", "complex", "bool", "float8_e3m4", "float8_e4m3",
       "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
       "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"});
  std::string name = type.code < kFamilies.size() ? std::string(kFamilies[type.code])
                                                  : concat("dlpack", +type.code);
  if (type.code < kDLBool) name += std::to_string(type.bits);
  if (type.lanes != 1) name += concat("x", type.lanes);
  return name;
}

DType convert_dlpack_dtype(DLDataType type) {
  // Cached, because a model uses few dtypes and building a name takes longer than a small call.
  static std::vector<std::pair<uint32_t, DType>> cache;
  const auto key = std::bit_cast<uint32_t>(type);
  for (const auto& [cached_key, dtype] : cache) {
    if (cached_key == key) return dtype;
  }
  const size_t bits = size_t{type.bits} * type.lanes;
  if (bits % 8 != 0)
    throw_argument_error("elements of ", bits, " bits are not supported. View them as uint8");
  return cache.emplace_back(key, DType(get_dlpack_name(type), bits / 8)).second;
}

DType convert_numpy_dtype(py::handle descriptor) {
  constexpr size_t kMaxCacheSize = 32;
  static std::vector<std::pair<PyObject*, DType>> cache;  // Holds a reference to each.
  for (const auto& [cached_key, dtype] : cache) {
    if (cached_key == descriptor.ptr()) return dtype;
  }
  if (descriptor.attr("hasobject").cast<bool>())
    throw_argument_error("arrays of Python objects cannot be sent");
  const DType dtype(py::str(descriptor).cast<std::string>(),
                    descriptor.attr("itemsize").cast<size_t>());
  if (cache.size() == kMaxCacheSize) {
    Py_DECREF(cache.back().first);
    cache.pop_back();
  }
  return cache.emplace_back(descriptor.inc_ref().ptr(), dtype).second;
}

bool call_predicate(py::handle object, const char* method) {
  return py::hasattr(object, method) && object.attr(method)().cast<bool>();
}

bool is_masked_array(py::handle numpy_array) {
  const py::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy.ma");
  return module && py::isinstance(numpy_array, module.attr("MaskedArray"));
}

bool is_read_only(const DLManagedTensorVersioned& tensor) {
  return (tensor.flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0;
}

bool is_gpu_memory(DLDevice device) {
  return device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged;
}

// DLPack requires a library's table to live as long as the process. Guarded by the GIL.
const DLPackExchangeAPI* last_gpu_library = nullptr;

const DLPackExchangeAPI* get_exchange_table(py::handle capsule) {
  static PyObject* last_capsule = nullptr;  // Holds a reference.
  static const DLPackExchangeAPI* last_table = nullptr;
  if (capsule.ptr() == last_capsule) return last_table;
  void* table = PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api");
  if (table == nullptr) throw py::error_already_set();
  Py_XDECREF(std::exchange(last_capsule, capsule.inc_ref().ptr()));
  return last_table = static_cast<const DLPackExchangeAPI*>(table);
}

Stream get_current_stream(const DLPackExchangeAPI& library, int gpu_index) {
  Stream stream;
  if (library.current_work_stream(kDLCUDA, gpu_index, &stream.handle) != 0)
    throw py::error_already_set();
  return stream;
}

}  // namespace

std::optional<Stream> find_current_stream(int gpu_index) {
  if (gpu_index == Operand::kNoGpu) return std::nullopt;
  if (last_gpu_library != nullptr) return get_current_stream(*last_gpu_library, gpu_index);
  const py::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!torch || !call_predicate(py::getattr(torch, "cuda", py::none()), "is_initialized"))
    return std::nullopt;
  const py::object capsule = torch.attr("Tensor").attr("__dlpack_c_exchange_api__");
  return get_current_stream(*get_exchange_table(capsule), gpu_index);
}

Operand::Operand(py::handle object, const char* name, Access access, int gpu_index)
    : object_(object), name_(name), gpu_index_(gpu_index) {
  static PyObject* const exchange_api = intern_string("__dlpack_c_exchange_api__");
  try {
    if (Py_TYPE(object.ptr()) == py::detail::npy_api::get().PyArray_Type_) {
      read_numpy(object);
    } else if (PyObject* api = _PyType_Lookup(Py_TYPE(object.ptr()), exchange_api);
               api != nullptr && PyCapsule_CheckExact(api)) {
      read_tensor(api, access);
    } else if (py::isinstance<py::array>(object)) {
      if (is_masked_array(object))
        throw_argument_error(name, " is a masked array, whose mask would be ignored. Pass ", name,
                             ".filled()");
      read_numpy(object);
    } else if (PyObject_CheckBuffer(object.ptr()) != 0) {
      read_buffer();
    } else if (py::hasattr(object, "__dlpack__")) {
      read_capsule();
    } else {
      throw_argument_error(
          name, " is a ", Py_TYPE(object.ptr())->tp_name,
          ", not a tensor, an array or an object with DLPack or the buffer protocol");
    }
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const auto reason = py::str(error.value()).cast<std::string>();
    throw_argument_error(
        name, " does not give access to its memory: ", reason.substr(0, reason.find('\n')),
        ". Pass a dense tensor; for a DTensor, pass to_local()");
  }
  if (array_.data == nullptr && array_.size_bytes() != 0) {
    throw_argument_error(name, " has a null data pointer. For a DTensor, pass to_local()");
  }
  if (access == kWrite && read_only_)
    throw_argument_error(name, " is read-only but is used as the output. Pass a writable ",
                         gpu_index_ == kAnyGpu ? "one" : "out=");
}

void Operand::set_ndim(size_t ndim) {
  if (ndim > kMaxDims)
    throw_argument_error(name_, " has ", ndim, " dimensions; the limit is ", kMaxDims);
  array_.ndim = ndim;
}

// Reads the array's own fields: the buffer protocol allocates, and rejects ml_dtypes' types.
void Operand::read_numpy(py::handle numpy_array) {
  const auto* fields = py::detail::array_proxy(numpy_array.ptr());
  set_ndim(static_cast<size_t>(fields->nd));
  for (size_t dim = 0; dim < array_.ndim; ++dim) {
    array_.extents[dim] = static_cast<size_t>(fields->dimensions[dim]);
    array_.strides[dim] = fields->strides[dim];
  }
  array_.data = reinterpret_cast<std::byte*>(fields->data);
  array_.dtype = convert_numpy_dtype(fields->descr);
  numpy_dtype_ = fields->descr;
  read_only_ = (fields->flags & py::detail::npy_api::NPY_ARRAY_WRITEABLE_) == 0;
}

template <class Tensor>
void Operand::read_dlpack(const Tensor& tensor, bool has_stream) {
  const DLDevice device = tensor.device;
  if (is_gpu_memory(device)) {
    if (gpu_index_ == kAnyGpu) gpu_index_ = device.device_id;
    // Every GPU can reach managed memory, and its device_id is always 0.
    if (device.device_type == kDLCUDA ? device.device_id != gpu_index_ : gpu_index_ == kNoGpu) {
      throw_argument_error(name_, " is on cuda:", device.device_id, ", but this group runs on ",
                           gpu_index_ == kNoGpu ? "the CPU" : concat("cuda:", gpu_index_),
                           ". Make it with device='cuda:", device.device_id, "'");
    }
    if (!has_stream)
      throw_argument_error(name_, " does not expose its current stream. Pass torch.from_dlpack(",
                           name_, ")");
  } else if (device.device_type != kDLCPU && device.device_type != kDLCUDAHost) {
    throw_argument_error(name_, " is neither in host memory nor on an NVIDIA GPU");
  }
  set_ndim(static_cast<size_t>(tensor.ndim));
  array_.dtype = convert_dlpack_dtype(tensor.dtype);
  dlpack_dtype_ = std::bit_cast<uint32_t>(tensor.dtype);
  array_.data =
      tensor.data != nullptr ? static_cast<std::byte*>(tensor.data) + tensor.byte_offset : nullptr;
  for (size_t dim = 0; dim < array_.ndim; ++dim) {
    array_.extents[dim] = static_cast<size_t>(tensor.shape[dim]);
    if (tensor.strides != nullptr) array_.strides[dim] = tensor.strides[dim] * array_.dtype.size;
  }
  if (tensor.strides == nullptr) array_.set_contiguous_strides();
}

void Operand::read_buffer() {
  PyObject* view = PyMemoryView_FromObject(object_.ptr());
  if (view == nullptr) {
    // JAX's buffer protocol rejects bfloat16, which its DLPack export supports.
    const py::error_already_set error;
    if (!error.matches(PyExc_Exception) || !py::hasattr(object_, "__dlpack__"))
      throw py::error_already_set(error);
    read_capsule();
    // JAX's arrays are immutable, and an unversioned capsule has no read-only flag.
    read_only_ |= PyCapsule_IsValid(export_.ptr(), "dltensor_versioned") == 0;
    return;
  }
  export_ = py::module_::import("numpy").attr("asarray")(steal_or_throw(view));
  read_numpy(export_);
}

// DLPack's C interface, which makes no Python call and no capsule.
void Operand::read_tensor(py::handle api, Access access) {
  const DLPackExchangeAPI* table = get_exchange_table(api);
  if (table->header.version.major != DLPACK_MAJOR_VERSION ||
      table->dltensor_from_py_object_no_sync == nullptr) {
    return read_capsule();
  }
  const TensorType type = TensorType::classify(Py_TYPE(object_.ptr()), api.ptr());
  // A pull copies the storage of such a tensor as it is.
  if (type.overrides_dispatch && gpu_index_ != kAnyGpu) {
    throw_argument_error(
        name_, " is a ", Py_TYPE(object_.ptr())->tp_name,
        ", whose memory may not hold its values. Pass a plain tensor; for a DTensor, pass "
        "to_local()");
  }
  // Only a managed tensor has flags.
  if (access == kWrite && !type.is_always_writable &&
      table->managed_tensor_from_py_object_no_sync != nullptr) {
    DLManagedTensorVersioned* managed = nullptr;
    if (table->managed_tensor_from_py_object_no_sync(object_.ptr(), &managed) != 0)
      throw py::error_already_set();
    read_only_ = is_read_only(*managed);
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
  DLTensor tensor;
  if (table->dltensor_from_py_object_no_sync(object_.ptr(), &tensor) != 0)
    throw py::error_already_set();
  read_dlpack(tensor, true);
  if (is_gpu_memory(tensor.device)) {
    array_.stream = get_current_stream(*table, gpu_index_);
    last_gpu_library = table;
  }
  is_tensor_ = true;
  if (type.is_torch && !type.is_always_writable) plain_tensor_ = view_as_plain_tensor(object_);
  if (type.is_torch && is_lazy_view(plain_tensor_ ? plain_tensor_ : object_)) {
    throw_argument_error(
        name_, " is a lazily conjugated or negated view. Pass resolve_conj().resolve_neg()");
  }
}

// The capsule is left unconsumed, so its own destructor frees the tensor.
void Operand::read_capsule() {
  try {
    export_ = object_.attr("__dlpack__")(
        py::arg("max_version") = py::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    // The fallback that DLPack specifies for producers older than 1.0.
    export_ = object_.attr("__dlpack__")();
  }
  const py::capsule capsule(export_);
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* managed = capsule.get_pointer<DLManagedTensorVersioned>();
    read_dlpack(managed->dl_tensor, false);
    read_only_ = is_read_only(*managed);
  } else {
    read_dlpack(capsule.get_pointer<DLManagedTensor>()->dl_tensor, false);
  }
  is_tensor_ = py::hasattr(object_, "new_empty");
}

py::object Operand::allocate_like(const Shape& shape) const {
  static PyObject* const new_empty = intern_string("new_empty");
  const py::tuple extents(shape.ndim);
  for (size_t dim = 0; dim < shape.ndim; ++dim) extents[dim] = shape.extents[dim];
  if (is_tensor_) {
    const py::handle prototype = plain_tensor_ ? plain_tensor_ : object_;
    py::object tensor =
        steal_or_throw(PyObject_CallMethodOneArg(prototype.ptr(), new_empty, extents.ptr()));
    // With small pages, the page faults of a large new tensor take several times as long as filling
    // it. NumPy requests huge pages itself.
    const size_t bytes = shape.get_element_count() * array_.dtype.size;
    if (bytes >= size_t{4} << 20 && !array_.stream)
      advise_huge_pages({Operand(tensor, "out", kWrite, gpu_index_).get_array().data, bytes});
    return tensor;
  }
  static const py::handle empty = py::object(py::module_::import("numpy").attr("empty")).release();
  if (numpy_dtype_) return empty(extents, numpy_dtype_);
  py::module_::import("ml_dtypes");  // Registers bfloat16 and the other narrow floats with NumPy.
  return empty(extents, get_dlpack_name(std::bit_cast<DLDataType>(dlpack_dtype_)));
}

}  // namespace allrail
