#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

namespace allrail::gpu {

inline void check_cuda(cudaError_t result, const char* operation) {
  if (result != cudaSuccess)
    throw Error({.message = concat(operation, ": ", cudaGetErrorString(result))});
}

// Nothing links the driver's library. Returns null if it lacks the function.
template <class Function>
Function* get_driver_function(const char* name) {
  void* function = nullptr;
  ::cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function*>(function);
}

// Makes a device current for the guard's lifetime, and selects the relaxed capture mode so that
// calls are legal while another stream is being captured.
//
// On a thread without a context, any runtime call except cudaSetDevice may create one on GPU 0, and
// so may restoring the previous device. The driver's cuCtxGetCurrent and cuCtxSetCurrent do not.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) noexcept {
    static const auto get_context = get_driver_function<int(void**)>("cuCtxGetCurrent");
    int current_device = -1;
    if (get_context != nullptr && get_context(&previous_context_) == 0 &&
        previous_context_ != nullptr)
      ::cudaGetDevice(&current_device);
    switched_ = current_device != device;
    if (switched_) ::cudaSetDevice(device);
    ::cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }

  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  ~DeviceGuard() {
    ::cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    if (!switched_) return;
    static const auto set_context = get_driver_function<int(void*)>("cuCtxSetCurrent");
    if (set_context != nullptr) set_context(previous_context_);
  }

 private:
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  bool switched_ = false;
  void* previous_context_ = nullptr;
};

}  // namespace allrail::gpu
