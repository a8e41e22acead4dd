#include "gpu/device.h"

#include <dlfcn.h>

namespace allrail::gpu {

std::shared_ptr<Memory> allocate_pinned_arena(Device& device, size_t size, bool shareable) {
  if (!shareable) {
    const std::shared_ptr<std::byte> pinned = device.allocate_pinned(size);
    return std::make_shared<Memory>(std::span(pinned.get(), size), pinned);
  }
  auto arena = std::make_shared<Memory>(size, true);
  arena->attach_resource(device.register_host_memory(arena->get_bytes()));
  return arena;
}

// The library is never unloaded, because captured graphs reference its kernels.
std::shared_ptr<Library> load_library(const std::string& path) {
  void* handle = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry_point = handle != nullptr ? ::dlsym(handle, "allrail_create_library") : nullptr;
  if (entry_point == nullptr)
    throw Error({.message = ::dlerror()});  // NOLINT(concurrency-mt-unsafe)
  std::shared_ptr<Library> library;
  reinterpret_cast<CreateLibrary*>(entry_point)(kProtocolVersion, &library);
  return library;
}

}  // namespace allrail::gpu
