#pragma once

#include <array>
#include <map>

#include "base/fd.h"
#include "base/memory.h"
#include "base/queue.h"
#include "link/link.h"

namespace allrail {

// The header of each frame on the stream. Little-endian, like every supported machine.
// Wire format.
struct TcpFrame {
  // NOLINTNEXTLINE(performance-enum-size): its width is part of the wire format.
  enum Kind : uint32_t { kWrite = 1, kSignaledWrite, kAck };

  Kind kind;
  uint32_t size;
  uint64_t target_offset;
  uint32_t region_key;  // Of the exported region, or 0 for the receive buffer.
  uint32_t flag_offset;
  uint64_t value;
  uint64_t delivered_count;  // Cumulative ACK: writes delivered so far at this frame's sender.
  // The kernel's copy is 16 times slower on Zen 3 if its target's page offset is 1 to 31 bytes
  // above its source's. A frame often starts a page, and NumPy and torch start at offsets 16
  // and 64.
  std::array<uint64_t, 3> padding{};
};

// A link over one TCP connection. The receiver's poll emulates an RDMA write: it copies the payload
// and stores the flag.
// NOLINTNEXTLINE(misc-multiple-inheritance): the bases are separate interfaces.
class TcpLink final : public Link, private TargetRegions {
 public:
  TcpLink(Fd socket, MemorySpan recv_buffer)
      : socket_(std::move(socket)), recv_buffer_(std::move(recv_buffer)) {}
  ~TcpLink() override;

  void post(const Write& write) noexcept override;
  LinkStatus poll() noexcept override;
  bool has_pending_bytes() const noexcept override {
    return error_ == 0 && (!outgoing_.empty() || ack_due_count_ > ack_sent_count_);
  }
  bool enable_zero_copy(PostedReceives& posted_receives) noexcept override {
    posted_receives_ = &posted_receives;
    return true;
  }
  TargetRegions* get_target_regions() noexcept override { return this; }
  uint64_t get_transferred_bytes() const noexcept override;
  pollfd get_pollfd() const noexcept override;
  std::string get_error() const override;

 private:
  struct OutgoingFrame {
    TcpFrame frame;
    Write::Parts parts;
  };

  RegionDescriptor export_region(const MemorySpan& span) override;
  void revoke_region(const RegionDescriptor& descriptor) noexcept override;

  void abort_link(const char* reason) noexcept;
  bool send_frames() noexcept;
  bool receive_frames() noexcept;
  void redirect_to_posted_receive() noexcept;
  void parse_frames(size_t buffered) noexcept;
  // Returns why the frame is invalid, or null.
  const char* process_header() noexcept;
  void finish_frame() noexcept;

  Fd socket_;
  MemorySpan recv_buffer_;
  int error_ = 0;
  const char* abort_reason_ = nullptr;  // If set, nothing more is sent or received.
  uint64_t stream_bytes_ = 0;           // Total bytes written to and read from the socket.

  Queue<OutgoingFrame, 2 * kMaxInFlight> outgoing_;
  // Bytes already sent of the first outgoing frame, including its payload.
  size_t front_sent_bytes_ = 0;
  size_t last_posted_size_ = 0;
  uint64_t posted_count_ = 0;
  uint64_t acked_count_ = 0;
  uint64_t reported_count_ = 0;

  PostedReceives* posted_receives_ = nullptr;
  PostedReceives::Entry* posted_receive_ = nullptr;  // Matches the incoming write, or is null.
  std::map<uint64_t, MemorySpan> exports_;           // By key. Keys are never reused.
  uint32_t last_region_key_ = 0;
  TcpFrame incoming_{};
  std::span<std::byte> destination_;  // For the part of the payload that is still missing.
  size_t header_received_bytes_ = 0;
  uint64_t delivered_count_ = 0;
  uint64_t ack_sent_count_ = 0;
  uint64_t ack_due_count_ = 0;  // Writes up to this count must be acknowledged immediately.
  // Receives a small write and its header in one system call. The rest of a large write is received
  // directly into its destination.
  std::array<std::byte, 33 << 10> buffer_{};
};

}  // namespace allrail
