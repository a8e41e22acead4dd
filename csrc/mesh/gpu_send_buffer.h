// GPUDirect, for sending. Kernels stage data in GPU memory and the NIC reads it there, so it never
// crosses into host memory on the sender. The receiver's side is unchanged.
#pragma once

#include "link/link.h"

namespace allrail {

// A copy of the arena's send buffers in GPU memory. It is a dma-buf that the CPU has mapped too, so
// a write that fails over to TCP or to a relay can still be read, though slowly.
class GpuSendBuffer {
 public:
  // `mapping` is the CPU's view of the memory at `device_address`, and mirrors `host_buffers`.
  GpuSendBuffer(std::shared_ptr<Memory> mapping, std::byte* device_address, int gpu_index,
                const MemorySpan& host_buffers)
      : region_({std::move(mapping), 0, host_buffers.size}),
        device_address_(device_address),
        gpu_index_(gpu_index),
        host_address_(host_buffers.data()) {}

  int get_gpu_index() const { return gpu_index_; }
  SourceRegion& get_region() { return region_; }

  // These translate an address in the arena's send buffers, for a kernel and for the CPU.
  std::byte* to_device_address(const std::byte* address) const {
    return device_address_ + (address - host_address_);
  }
  std::byte* to_mapped_address(const std::byte* address) const {
    return region_.get_span().data() + (address - host_address_);
  }

  // Makes a write from the arena read the same offset of this buffer.
  void redirect_write(Write& write) {
    write.source = to_mapped_address(write.source);
    write.source_region = &region_;
  }

 private:
  SourceRegion region_;
  std::byte* const device_address_;
  const int gpu_index_;
  const std::byte* const host_address_;
};

}  // namespace allrail
