#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>

#include "base/fd.h"

namespace allrail {

// A zero-initialized mapping that forked children do not inherit.
class Memory {
 public:
  // If `shareable`, the memory is a memfd, which needs no /dev/shm and is freed with its last
  // reference.
  Memory(size_t size, bool shareable);
  // Maps part of another process's shareable memory.
  Memory(int fd, size_t offset, size_t size);
  // Maps a dma-buf, whose memory `owner` frees.
  Memory(Fd dma_buf, size_t size, std::shared_ptr<void> owner);
  // Wraps external memory that `owner` frees. It need not be zeroed or excluded from forks.
  Memory(std::span<std::byte> bytes, std::shared_ptr<void> owner)
      : bytes_(bytes), resource_(std::move(owner)) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  std::span<std::byte> get_bytes() const { return bytes_; }
  int get_fd() const { return fd_.get(); }
  bool is_dma_buf() const { return is_dma_buf_; }
  // Keeps `resource`, such as a GPU registration, alive until just before the memory is unmapped.
  void attach_resource(std::shared_ptr<void> resource) { resource_ = std::move(resource); }
  // Releases another process's pages by mapping anonymous memory over them, so the addresses stay
  // valid. No-op after `disable_detach`, which is for pages that a GPU has pinned.
  void detach();
  void disable_detach() { detachable_ = false; }

 private:
  void map(int flags, int fd, size_t offset, size_t size);

  Fd fd_;
  std::span<std::byte> bytes_;
  bool mapped_ = false;
  bool is_dma_buf_ = false;
  std::atomic<bool> detachable_ = false;
  std::shared_ptr<void> resource_;
};

void advise_huge_pages(std::span<std::byte> bytes);

// A byte range of a mapping. It shares ownership of the mapping.
struct MemorySpan {
  std::shared_ptr<Memory> memory;
  size_t offset = 0;
  size_t size = 0;

  std::byte* data() const { return memory->get_bytes().data() + offset; }
};

}  // namespace allrail
