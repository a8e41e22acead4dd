// Emulates the CUDA runtime's memory calls. Freed memory is made inaccessible and never reused.
// Registered shared memory gets a device address that differs from its host address.
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "grid.h"

namespace {

struct Allocation {
  size_t size;
  char* device_address;
  int export_fd = -1;  // The memfd that replaced its pages when it was exported.
};

struct IpcHandle {
  pid_t pid;
  int fd;
  size_t size;
};

std::mutex allocations_mutex;
std::map<char*, Allocation, std::greater<>> allocations;

// Replaces the pages at `address` with those of a new memfd, and returns it, or -1.
int move_to_memfd(void* address, size_t size, const char* name) {
  const int fd = ::memfd_create(name, MFD_CLOEXEC);
  const bool is_moved =
      ::write(fd, address, size) == static_cast<ssize_t>(size) &&
      ::mmap(address, size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED, fd, 0) != MAP_FAILED;
  return is_moved ? fd : -1;
}

cudaError_t register_allocation(void* memory, Allocation allocation) {
  const std::scoped_lock lock(allocations_mutex);
  if (!allocations.emplace(static_cast<char*>(memory), allocation).second)
    return cudaErrorHostMemoryAlreadyRegistered;
  emulator::add_to_counter(emulator::get_state().allocation_count);
  return cudaSuccess;
}

}  // namespace

cudaError_t emulator::allocate(void** memory, size_t size) {
  *memory = ::mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::memset(*memory, 0xA5, size);
  return register_allocation(*memory, {size + 1, static_cast<char*>(*memory)});
}

cudaError_t emulator::deallocate(void* memory, bool owned) {
  const std::scoped_lock lock(allocations_mutex);
  const auto found = allocations.extract(static_cast<char*>(memory));
  if (!found) return cudaErrorInvalidValue;
  const auto [size, device_address, export_fd] = found.mapped();
  if (export_fd >= 0) ::close(export_fd);
  if ((owned || device_address != memory) &&
      ::mmap(device_address, size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) ==
          MAP_FAILED) {
    return cudaErrorInvalidValue;
  }
  emulator::add_to_counter(emulator::get_state().allocation_count, -1);
  return cudaSuccess;
}

int emulator::get_device_attribute(int* value, int /*attribute*/, int /*device*/) {
  *value = static_cast<int>(get_state().supports_dma_buf);
  return 0;
}

int emulator::export_dma_buf(int* fd, void* address, size_t size, int handle_type, uint64_t flags) {
  const auto page_size = static_cast<size_t>(::getpagesize());
  if (get_state().supports_dma_buf == 0 || handle_type != 1 || flags != 0 ||
      (reinterpret_cast<uintptr_t>(address) | size) % page_size != 0)
    return cudaErrorInvalidValue;
  *fd = move_to_memfd(address, size, "dma-buf");
  if (*fd < 0) return cudaErrorMemoryAllocation;
  add_to_counter(get_state().dma_buf_count);
  return 0;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaMalloc(void** memory, size_t size) {
  return emulator::is_unsafe_call_prohibited() ? cudaErrorStreamCaptureUnsupported
                                               : emulator::allocate(memory, size);
}

cudaError_t cudaFree(void* memory) {
  emulator::add_to_counter(emulator::get_state().device_sync_count);
  return emulator::is_unsafe_call_prohibited() ? cudaErrorStreamCaptureUnsupported
                                               : emulator::deallocate(memory, true);
}

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned flags) {
  return flags == (cudaHostAllocMapped | cudaHostAllocPortable) ? cudaMalloc(memory, size)
                                                                : cudaErrorInvalidValue;
}

cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaHostRegister(void* memory, size_t size, unsigned /*flags*/) {
  void* alias = ::mremap(memory, 0, size, MREMAP_MAYMOVE);
  return register_allocation(memory,
                             {size, static_cast<char*>(alias != MAP_FAILED ? alias : memory)});
}

cudaError_t cudaHostUnregister(void* memory) {
  emulator::add_to_counter(emulator::get_state().device_sync_count);
  return emulator::deallocate(memory, false);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* memory) {
  const std::scoped_lock lock(allocations_mutex);
  const auto found = allocations.find(static_cast<char*>(memory));
  if (found == allocations.end()) return cudaErrorInvalidValue;
  Allocation& allocation = found->second;
  if (allocation.export_fd < 0)
    allocation.export_fd = move_to_memfd(memory, allocation.size, "cuda-ipc");
  const IpcHandle fields{::getpid(), allocation.export_fd, allocation.size};
  std::memcpy(handle, &fields, sizeof fields);
  return cudaSuccess;
}

// Like CUDA, it rejects a handle in the process that exported it.
cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  IpcHandle fields{};
  std::memcpy(&fields, &handle, sizeof fields);
  if (fields.pid == ::getpid()) return cudaErrorDeviceUninitialized;
  const std::string path =
      "/proc/" + std::to_string(fields.pid) + "/fd/" + std::to_string(fields.fd);
  const int fd = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  *memory = ::mmap(nullptr, fields.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  ::close(fd);
  if (*memory == MAP_FAILED) return cudaErrorPeerAccessUnsupported;
  return register_allocation(*memory, {fields.size, static_cast<char*>(*memory)});
}

cudaError_t cudaIpcCloseMemHandle(void* memory) { return cudaFree(memory); }

cudaError_t cudaHostGetDevicePointer(void** address, void* memory, unsigned /*flags*/) {
  const std::scoped_lock lock(allocations_mutex);
  auto* host_address = static_cast<char*>(memory);
  const auto found = allocations.lower_bound(host_address);
  if (found == allocations.end() || host_address >= found->first + found->second.size)
    return cudaErrorInvalidValue;
  *address = found->second.device_address + (host_address - found->first);
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
