#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/device_guard.h"

namespace allrail::gpu {

// Freeing pinned or GPU memory synchronizes the device and blocks other threads' launches. Released
// blocks are therefore cached until the process's last Device closes, so a server with an open
// group or publication never stalls on a free.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  // The `location` of pinned host memory. Other values are GPU indices.
  static constexpr int kPinned = -1;

  // Not zeroed. The result does not keep the pool alive.
  std::shared_ptr<std::byte> allocate(int device, int location, size_t size) {
    std::shared_ptr<std::byte> memory = take_unused(location, size);
    if (!memory) {
      memory = allocate_block(device, location, size);
      const std::scoped_lock lock(mutex_);
      blocks_.push_back({location, size, memory, true});
    }
    return {memory.get(), [memory, weak_pool = weak_from_this()](std::byte* released) {
              if (const auto pool = weak_pool.lock()) pool->mark_unused(released);
            }};
  }

  bool contains(const std::byte* address) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(blocks_, [=](const Block& block) {
      return !std::less<>()(address, block.memory.get()) &&
             std::less<>()(address, block.memory.get() + block.size);
    });
  }

 private:
  struct Block {
    int location;
    size_t size;
    std::shared_ptr<std::byte> memory;
    bool in_use;
  };

  std::shared_ptr<std::byte> take_unused(int location, size_t size) {
    const std::scoped_lock lock(mutex_);
    for (Block& block : blocks_) {
      if (block.location == location && block.size == size && !std::exchange(block.in_use, true))
        return block.memory;
    }
    return nullptr;
  }

  void mark_unused(const std::byte* address) {
    const std::scoped_lock lock(mutex_);
    for (Block& block : blocks_) block.in_use &= block.memory.get() != address;
  }

  static std::shared_ptr<std::byte> allocate_block(int device, int location, size_t size) {
    const DeviceGuard guard(device);
    void* memory = nullptr;
    if (location != kPinned) {
      check_cuda(::cudaMalloc(&memory, size), "cudaMalloc");
    } else {  // Not write-combined: the CPU reads it too.
      check_cuda(::cudaHostAlloc(&memory, size, cudaHostAllocMapped | cudaHostAllocPortable),
                 "cudaHostAlloc");
    }
    return {static_cast<std::byte*>(memory), [device, location](std::byte* block) {
              const DeviceGuard free_guard(device);
              location != kPinned ? ::cudaFree(block) : ::cudaFreeHost(block);
            }};
  }

  std::mutex mutex_;
  std::vector<Block> blocks_;
};

}  // namespace allrail::gpu
