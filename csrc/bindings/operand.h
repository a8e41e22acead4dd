#pragma once

#include "array/array.h"
#include "bindings/python.h"

namespace allrail {

// A Python object's memory: a NumPy array, a torch tensor, or anything with the buffer protocol or
// DLPack. Valid while the object lives. Construction and destruction need the GIL.
class Operand {
 public:
  enum Access : uint8_t { kRead, kWrite };

  static constexpr int kNoGpu = -1;
  static constexpr int kAnyGpu = -2;

  // `name` is the argument's name, for error messages. `object` must be in host memory or on GPU
  // `gpu_index`.
  Operand(py::handle object, const char* name, Access access, int gpu_index);

  const Array& get_array() const { return array_; }
  int get_gpu_index() const { return gpu_index_; }
  // A new array of this dtype: a tensor for a tensor, otherwise a NumPy array.
  py::object allocate_like(const Shape& shape) const;

 private:
  void read_numpy(py::handle numpy_array);
  void read_buffer();
  void read_tensor(py::handle api, Access access);
  void read_capsule();
  void set_ndim(size_t ndim);
  template <class Tensor>
  void read_dlpack(const Tensor& tensor, bool has_stream);

  py::handle object_;
  const char* name_;
  int gpu_index_;
  py::object export_;        // Keeps a buffer or a DLPack tensor alive.
  py::object plain_tensor_;  // Set for a torch subclass with an export of its own.
  py::handle numpy_dtype_;
  uint32_t dlpack_dtype_ = 0;  // A DLDataType.
  bool is_tensor_ = false;
  bool read_only_ = false;
  Array array_;
};

// The calling thread's current stream on `gpu`, for a call that takes no tensor. It queries the
// library of the last GPU operand, or else torch if that has initialized CUDA.
std::optional<Stream> find_current_stream(int gpu_index);

}  // namespace allrail
