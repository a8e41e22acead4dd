#include <array>
#include <bit>
#include <cstdio>
#include <cstring>

#include "cuda/kernels.h"
#include "cuda/memory_pool.h"
#include "cuda/ordered_stream.h"

namespace allrail::gpu {
namespace {

class CudaDevice final : public Device, public std::enable_shared_from_this<CudaDevice> {
 public:
  CudaDevice(int index, std::shared_ptr<MemoryPool> pool) : index_(index), pool_(std::move(pool)) {
    const DeviceGuard guard(index_);
    check_cuda(::cudaGetDeviceProperties(&properties_, index), "cudaGetDeviceProperties");
    // Loads every kernel now: lazy loading at first launch would block on a spinning kernel.
    for (const KernelEntry& kernel : get_kernel_table()) {
      cudaFuncAttributes attributes{};
      const cudaError_t result = ::cudaFuncGetAttributes(&attributes, kernel.function);
      if (result == cudaErrorNoKernelImageForDevice) {
        throw Error({.message = concat("allrail has no kernels for the ", get_name(), " (sm_",
                                       properties_.major, properties_.minor,
                                       "). Build it with ALLRAIL_ARCHITECTURES set in CMake")});
      }
      check_cuda(result, "loading the kernels");
    }
    check_cuda(::cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
  }

  ~CudaDevice() override {
    const DeviceGuard guard(index_);
    ::cudaStreamDestroy(stream_);
  }

  int get_index() const override { return index_; }
  std::string get_name() const override { return properties_.name; }
  unsigned get_multiprocessor_count() const override {
    return static_cast<unsigned>(properties_.multiProcessorCount);
  }

  std::string get_pci_address() const override {
    std::array<char, 32> text{};
    std::snprintf(text.data(), text.size(), "%04x:%02x:%02x.0", properties_.pciDomainID,
                  properties_.pciBusID, properties_.pciDeviceID);
    return text.data();
  }

  bool supports_dma_buf() const override {
    // CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED and _DMA_BUF_MMAP_SUPPORTED. The second needs a driver
    // for CUDA 13.3.
    constexpr std::array kAttributes{124, 152};
    const DeviceGuard guard(index_);
    const auto get_attribute = get_driver_function<int(int*, int, int)>("cuDeviceGetAttribute");
    return std::ranges::all_of(kAttributes, [&](int attribute) {
      int value = 0;
      return get_attribute(&value, attribute, index_) == 0 && value != 0;
    });
  }

  DmaBuf allocate_dma_buf(size_t size) override {
    constexpr int kDmaBufHandle = 1;  // CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD.
    // The range must be page-aligned. An allocation of whole GPU pages is.
    constexpr size_t kGpuPageSize = size_t{2} << 20;
    size = (size + kGpuPageSize - 1) / kGpuPageSize * kGpuPageSize;
    const std::shared_ptr<std::byte> memory = allocate(size);
    const DeviceGuard guard(index_);
    const auto get_handle = get_driver_function<int(int*, void*, size_t, int, uint64_t)>(
        "cuMemGetHandleForAddressRange");
    int fd = -1;
    if (const int result = get_handle(&fd, memory.get(), size, kDmaBufHandle, 0); result != 0)
      throw Error({.message = concat("cuMemGetHandleForAddressRange returned error ", result)});
    return {Fd(fd), memory};
  }

  MemoryHandle export_memory(std::byte* memory) override {
    const DeviceGuard guard(index_);
    cudaIpcMemHandle_t handle{};
    check_cuda(::cudaIpcGetMemHandle(&handle, memory), "cudaIpcGetMemHandle");
    return std::bit_cast<MemoryHandle>(handle);
  }

  std::shared_ptr<std::byte> import_memory(const MemoryHandle& handle) override {
    const DeviceGuard guard(index_);
    void* memory = nullptr;
    check_cuda(::cudaIpcOpenMemHandle(&memory, std::bit_cast<cudaIpcMemHandle_t>(handle),
                                      cudaIpcMemLazyEnablePeerAccess),
               "cudaIpcOpenMemHandle");
    return make_owner(memory, ::cudaIpcCloseMemHandle);
  }

  std::shared_ptr<std::byte> allocate(size_t size) override {
    const DeviceGuard guard(index_);
    std::shared_ptr<std::byte> memory = pool_->allocate(index_, index_, size);
    check_cuda(::cudaMemsetAsync(memory.get(), 0, size, stream_), "cudaMemsetAsync");
    synchronize_stream(get_internal_stream());
    return memory;
  }

  std::shared_ptr<std::byte> allocate_pinned(size_t size) override {
    std::shared_ptr<std::byte> memory = pool_->allocate(index_, MemoryPool::kPinned, size);
    std::memset(memory.get(), 0, size);
    return memory;
  }

  std::shared_ptr<std::byte> allocate_async(Stream stream, size_t size) override {
    const DeviceGuard guard(index_);
    auto* handle = static_cast<cudaStream_t>(stream.handle);
    void* memory = nullptr;
    check_cuda(::cudaMallocAsync(&memory, size, handle), "cudaMallocAsync");
    return make_owner(memory, [handle](void* pointer) { ::cudaFreeAsync(pointer, handle); });
  }

  std::shared_ptr<void> register_host_memory(std::span<std::byte> bytes) override {
    if (pool_->contains(bytes.data())) return nullptr;
    const DeviceGuard guard(index_);
    check_cuda(::cudaHostRegister(bytes.data(), bytes.size(),
                                  cudaHostRegisterMapped | cudaHostRegisterPortable),
               "cudaHostRegister");
    return make_owner(bytes.data(), ::cudaHostUnregister);
  }

  std::byte* get_device_pointer(void* pinned) override {
    const DeviceGuard guard(index_);
    void* address = nullptr;
    check_cuda(::cudaHostGetDevicePointer(&address, pinned, 0), "cudaHostGetDevicePointer");
    return static_cast<std::byte*>(address);
  }

  Stream get_internal_stream() const override { return {stream_}; }

  void enqueue_copy(void* target, const void* source, size_t size) override {
    const DeviceGuard guard(index_);
    check_cuda(::cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream_),
               "cudaMemcpyAsync");
  }

  void synchronize_stream(Stream stream) override {
    const DeviceGuard guard(index_);
    check_cuda(::cudaStreamSynchronize(static_cast<cudaStream_t>(stream.handle)),
               "cudaStreamSynchronize");
  }

  bool is_capturing(Stream stream) override {
    const DeviceGuard guard(index_);
    return gpu::is_capturing(static_cast<cudaStream_t>(stream.handle));
  }

  std::unique_ptr<OrderedStream> create_ordered_stream() override {
    return std::make_unique<CudaOrderedStream>(shared_from_this(), stream_);
  }

 private:
  template <class Free>
  std::shared_ptr<std::byte> make_owner(void* memory, Free free) {
    return {static_cast<std::byte*>(memory), [self = shared_from_this(), free](std::byte* pointer) {
              const DeviceGuard guard(self->index_);
              free(pointer);
            }};
  }

  int index_;
  std::shared_ptr<MemoryPool> pool_;
  cudaDeviceProp properties_{};
  cudaStream_t stream_ = nullptr;
};

int select_device(int index) {
  int device_count = 0;
  const cudaError_t result = ::cudaGetDeviceCount(&device_count);
  if (result == cudaErrorInsufficientDriver) {
    int version = 0;
    ::cudaDriverGetVersion(&version);
    throw Error({.message = version == 0
                                ? "no NVIDIA driver is loaded. In a container, pass --gpus all"
                                : concat("the NVIDIA driver is for CUDA ", version / 1000, ".",
                                         version % 1000 / 10, ", and allrail was built for CUDA ",
                                         CUDART_VERSION / 1000, ". Update the driver")});
  }
  if (result != cudaErrorNoDevice) check_cuda(result, "starting CUDA");
  if (std::max(index, 0) >= device_count) {
    throw Error({.message = concat("this process sees ", device_count,
                                   " GPUs. Check the device index and CUDA_VISIBLE_DEVICES")});
  }
  if (index < 0) check_cuda(::cudaGetDevice(&index), "cudaGetDevice");
  return index;
}

class CudaLibrary final : public Library, public std::enable_shared_from_this<CudaLibrary> {
 public:
  std::shared_ptr<Device> open_device(int index) override {
    return std::make_shared<CudaDevice>(
        select_device(index), std::shared_ptr<MemoryPool>(shared_from_this(), pool_.get()));
  }

 private:
  std::shared_ptr<MemoryPool> pool_ = std::make_shared<MemoryPool>();
};

}  // namespace

extern "C" [[gnu::visibility("default")]] void allrail_create_library(
    int protocol_version, std::shared_ptr<Library>* library) {
  if (protocol_version != kProtocolVersion) {
    throw Error({.message = concat("the CUDA library has protocol version ", kProtocolVersion,
                                   ", expected ", protocol_version, ". Install allrail again")});
  }
  *library = std::make_shared<CudaLibrary>();
}

}  // namespace allrail::gpu
