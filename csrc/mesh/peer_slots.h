#pragma once

#include <cstring>

#include "fabric/channel.h"
#include "fabric/peer_buffers.h"
#include "mesh/layout.h"

namespace allrail {

// The recv and send slots for one peer, and the channel to that peer. Requires the progress lock.
class PeerSlots {
 public:
  PeerSlots() = default;
  PeerSlots(Channel& channel, const PeerBuffers& buffers)
      : channel_(&channel),
        recv_buffer_(buffers.recv_buffer.data()),
        send_buffer_(
            (is_peer_mapped() ? channel.get_peer_recv_buffer() : buffers.send_buffer).data()) {}

  Channel& get_channel() const { return *channel_; }
  std::byte* get_recv_slot(size_t slot_offset) const { return recv_buffer_ + slot_offset; }
  // The address at which data for the peer is staged.
  std::byte* get_send_slot(size_t slot_offset) const { return send_buffer_ + slot_offset; }
  // Whether the send slots are the peer's mapped recv buffer. If so, a staged slot cannot be reused
  // for another peer.
  bool is_peer_mapped() const { return channel_->get_peer_recv_buffer().memory != nullptr; }

  template <class Header>
  static void write_header(std::byte* send_slot, const Header& header) {
    static_assert(sizeof header <= Layout::kPayloadOffset - Layout::kHeaderOffset);
    std::memcpy(send_slot + Layout::kHeaderOffset, &header, sizeof header);
  }

  // Returns the request that writes `send_slot` to the peer and sets the slot's flag. Chunks of a
  // multi-chunk message are striped over the rails.
  static WriteRequest make_write_request(const std::byte* send_slot, size_t slot_offset,
                                         bool with_header, size_t payload_size, uint64_t flag_value,
                                         bool is_multi_chunk) {
    const size_t start_offset = with_header ? Layout::kHeaderOffset : Layout::kPayloadOffset;
    // Below this size, tracking a striped write costs more than striping saves.
    constexpr size_t kMinStripedBytes = 4096;
    return {{send_slot + start_offset, Layout::kPayloadOffset - start_offset + payload_size,
             slot_offset + start_offset, slot_offset, flag_value},
            is_multi_chunk && payload_size >= kMinStripedBytes};
  }

 private:
  Channel* channel_ = nullptr;
  std::byte* recv_buffer_ = nullptr;
  std::byte* send_buffer_ = nullptr;
};

}  // namespace allrail
