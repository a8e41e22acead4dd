// The interface between the core, which builds and loads without CUDA, and the CUDA library.
// Failures throw Error. The proxy and progress threads must not call it.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/memory.h"
#include "gpu/shared.h"

namespace allrail::gpu {

struct Grid {
  unsigned tile_count = 1;
  unsigned block_row_count = 1;
  unsigned thread_count = kThreadsPerBlock;  // Per block.
};

struct KernelLaunch {
  template <class Call>
  KernelLaunch(KernelId kernel_id, Grid grid_shape, const Call& call)
      : kernel(kernel_id), grid(grid_shape), argument(&call), argument_size(sizeof call) {}

  KernelId kernel;
  Grid grid;
  const void* argument;
  size_t argument_size;
};

// Runs work in the order in which it was enqueued or its graph was replayed, across CUDA streams.
// Not thread-safe.
class OrderedStream {
 public:
  virtual ~OrderedStream() = default;

  // The kernels are also ordered within each of `other_streams`. After an error of kind kArgument,
  // none of them will run.
  virtual void launch(Stream stream, std::span<const KernelLaunch> launches,
                      std::span<OrderedStream* const> other_streams) = 0;
  void launch(Stream stream, std::span<const KernelLaunch> launches) {
    launch(stream, launches, {});
  }
  // While set, captures that this thread begins get no event nodes, which a conditional node's body
  // cannot contain. The caller orders them with one launch before and one after in the enclosing
  // capture.
  virtual void set_nested_captures(bool nested) = 0;
  // Enqueues a copy on the device's internal stream. Host memory must be pinned.
  virtual void enqueue_copy(void* target, const void* source, size_t size) = 0;
  virtual bool is_idle() = 0;
  // Whether any kernel launched through this object was captured in a graph.
  virtual bool is_captured() const = 0;
};

// GPU memory that a NIC can register.
struct DmaBuf {
  Fd fd;
  std::shared_ptr<std::byte> memory;
};

// Names GPU memory in another process of this host.
using MemoryHandle = std::array<std::byte, 64>;

// Returned objects may outlive the Device. Allocations are zeroed unless stated otherwise.
class Device {
 public:
  virtual ~Device() = default;

  virtual int get_index() const = 0;
  virtual std::string get_name() const = 0;
  virtual unsigned get_multiprocessor_count() const = 0;
  virtual std::string get_pci_address() const = 0;  // As in /sys/bus/pci/devices.
  // Whether `allocate_dma_buf` can work.
  virtual bool supports_dma_buf() const = 0;

  virtual std::shared_ptr<std::byte> allocate(size_t size) = 0;
  virtual std::shared_ptr<std::byte> allocate_pinned(size_t size) = 0;
  virtual DmaBuf allocate_dma_buf(size_t size) = 0;
  // `memory` must be the result of `allocate`.
  virtual MemoryHandle export_memory(std::byte* memory) = 0;
  // Throws in the exporting process, and if this GPU cannot access the exporter's.
  virtual std::shared_ptr<std::byte> import_memory(const MemoryHandle& handle) = 0;
  // Not zeroed. Allocated and freed in stream order, also during graph capture.
  virtual std::shared_ptr<std::byte> allocate_async(Stream stream, size_t size) = 0;
  // Pins `bytes` for the lifetime of the result. Does nothing for memory from allocate_pinned().
  // Unpinning synchronizes with the GPU.
  virtual std::shared_ptr<void> register_host_memory(std::span<std::byte> bytes) = 0;
  virtual std::byte* get_device_pointer(void* pinned) = 0;
  virtual Stream get_internal_stream() const = 0;
  virtual void enqueue_copy(void* target, const void* source,
                            size_t size) = 0;  // On the internal stream.
  virtual void synchronize_stream(Stream stream) = 0;
  virtual bool is_capturing(Stream stream) = 0;
  virtual std::unique_ptr<OrderedStream> create_ordered_stream() = 0;
};

// Allocates an arena that kernels can access. Other processes cannot map CUDA's allocations, so a
// `shareable` arena is a memfd registered with CUDA.
std::shared_ptr<Memory> allocate_pinned_arena(Device& device, size_t size, bool shareable);

// The loaded CUDA library. It owns the pool of pinned and GPU memory, and its devices keep it
// alive.
class Library {
 public:
  virtual ~Library() = default;
  // Loads every kernel. An `index` of -1 selects the calling thread's current device.
  virtual std::shared_ptr<Device> open_device(int index) = 0;
};

// The type of the CUDA library's only export, `allrail_create_library`.
using CreateLibrary = void(int protocol_version, std::shared_ptr<Library>* library);

std::shared_ptr<Library> load_library(const std::string& path);

}  // namespace allrail::gpu
