#pragma once

#include <utility>

#include "base/copy.h"
#include "base/flag.h"
#include "base/memory.h"
#include "link/link.h"

namespace allrail {

// A link to a rank on this host. A write is a copy into shared memory, then a flag store.
class ShmLink final : public Link {
 public:
  explicit ShmLink(MemorySpan peer_recv_buffer)
      : peer_recv_buffer_(std::move(peer_recv_buffer)), peer_recv_data_(peer_recv_buffer_.data()) {}

  void post(const Write& write) noexcept override {
    ALLRAIL_ASSERT(write.target_region == kRecvBufferRegion);
    ALLRAIL_ASSERT(is_within_bounds(write.target_offset, write.size, peer_recv_buffer_.size));
    ALLRAIL_ASSERT(is_valid_flag_offset(write.flag_offset, peer_recv_buffer_.size));
    std::byte* target = peer_recv_data_ + write.target_offset;
    if (write.size != 0 && write.source != target) copy_bytes(target, write.source, write.size);
    store_flag(peer_recv_data_ + write.flag_offset, write.value);
    ++unreported_count_;
  }

  LinkStatus poll() noexcept override { return {.completed = std::exchange(unreported_count_, 0)}; }

  MemorySpan get_peer_recv_buffer() const noexcept override { return peer_recv_buffer_; }

 private:
  MemorySpan peer_recv_buffer_;
  std::byte* peer_recv_data_;
  uint32_t unreported_count_ = 0;
};

}  // namespace allrail
