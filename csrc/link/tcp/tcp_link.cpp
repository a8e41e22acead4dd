#include "link/tcp/tcp_link.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/copy.h"
#include "base/error.h"
#include "base/flag.h"

namespace allrail {
namespace {

constexpr const char* kInvalidFrameError = "the peer sent a frame that breaks the protocol";
constexpr const char* kNotExportedError = "the peer wrote to a region that is not exported";
// Covers a frame's header and the part of its write that precedes a posted receive.
constexpr size_t kReadAheadBytes = 128;

}  // namespace

// Resets the connection if writes are unacknowledged. They were resent on another rail or are no
// longer needed, so the kernel should not keep retransmitting them.
TcpLink::~TcpLink() {
  const linger linger_option{acked_count_ != posted_count_ ? 1 : 0, 0};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &linger_option, sizeof linger_option);
}

void TcpLink::post(const Write& write) noexcept {
  ALLRAIL_ASSERT(write.size <= Write::kMaxSize && write.flag_offset <= UINT32_MAX);
  TcpFrame frame{write.signaled ? TcpFrame::kSignaledWrite : TcpFrame::kWrite,
                 static_cast<uint32_t>(write.size),
                 write.target_offset,
                 0,
                 static_cast<uint32_t>(write.flag_offset),
                 write.value,
                 0};
  if (write.target_region != kRecvBufferRegion) {
    const RegionDescriptor* target = find_import(write.target_region);
    // Key 0 would direct the write to the receive buffer.
    if (target == nullptr || static_cast<uint32_t>(target->key) == 0)
      return abort_link(kNotImportedError);
    frame.region_key = static_cast<uint32_t>(target->key);
  }
  outgoing_.push({frame, write.get_parts()});
  ++posted_count_;
  last_posted_size_ = write.size;
  if (outgoing_.size() == 1) send_frames();
}

LinkStatus TcpLink::poll() noexcept {
  const uint64_t previous_stream_bytes = stream_bytes_;
  bool progressed = receive_frames();
  const auto received_bytes = static_cast<uint32_t>(stream_bytes_ - previous_stream_bytes);
  if (outgoing_.empty() && ack_due_count_ > ack_sent_count_) {
    outgoing_.push({{TcpFrame::kAck, 0, 0, 0, 0, 0, 0}, {}});
  }
  progressed |= send_frames();
  const auto completed = static_cast<uint32_t>(acked_count_ - reported_count_);
  reported_count_ = acked_count_;
  // Reports a failure only after all data received before the disconnect has been delivered.
  return {completed, progressed, error_ != 0 && !progressed, received_bytes};
}

uint64_t TcpLink::get_transferred_bytes() const noexcept {
  int unacknowledged = 0;
  ::ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
  return stream_bytes_ - std::min(stream_bytes_, static_cast<uint64_t>(unacknowledged));
}

pollfd TcpLink::get_pollfd() const noexcept {
  return {socket_.get(), static_cast<short>(has_pending_bytes() ? POLLIN | POLLOUT : POLLIN), 0};
}

std::string TcpLink::get_error() const {
  return abort_reason_ != nullptr ? abort_reason_ : format_errno(error_);
}

RegionDescriptor TcpLink::export_region(const MemorySpan& span) {
  if (last_region_key_ == UINT32_MAX) throw_errno("exporting a region", EOVERFLOW);
  exports_[++last_region_key_] = span;
  return {0, span.size, last_region_key_};
}

void TcpLink::revoke_region(const RegionDescriptor& descriptor) noexcept {
  if (exports_.erase(descriptor.key) != 0 && header_received_bytes_ == sizeof incoming_ &&
      incoming_.region_key == descriptor.key)
    abort_link(kNotExportedError);
}

void TcpLink::abort_link(const char* reason) noexcept {
  if (abort_reason_ == nullptr) abort_reason_ = reason;
  error_ = EPROTO;
}

bool TcpLink::send_frames() noexcept {
  bool progressed = false;
  while (error_ == 0 && !outgoing_.empty()) {
    auto& [frame, parts] = outgoing_.front();
    if (front_sent_bytes_ == 0) frame.delivered_count = delivered_count_;
    std::array<iovec, 3> iov{{{&frame, sizeof frame},
                              {const_cast<std::byte*>(parts[0].data()), parts[0].size()},
                              {const_cast<std::byte*>(parts[1].data()), parts[1].size()}}};
    for (size_t sent_bytes = front_sent_bytes_; iovec& part : iov) {
      const size_t count = std::min(sent_bytes, part.iov_len);
      part = {static_cast<std::byte*>(part.iov_base) + count, part.iov_len - count};
      sent_bytes -= count;
    }
    msghdr message{};
    message.msg_iov = iov.data();
    message.msg_iovlen = iov.size();
    const ssize_t sent = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0) {
      if (!would_block()) error_ = errno;
      break;
    }
    progressed = true;
    stream_bytes_ += static_cast<size_t>(sent);
    front_sent_bytes_ += static_cast<size_t>(sent);
    if (front_sent_bytes_ < sizeof frame + frame.size) break;
    ack_sent_count_ = frame.delivered_count;
    front_sent_bytes_ = 0;
    outgoing_.pop();
  }
  return progressed;
}

bool TcpLink::receive_frames() noexcept {
  if (abort_reason_ != nullptr) return false;
  ssize_t received = 0;
  if (destination_.empty()) {
    // A frame that exceeds the buffer takes two calls anyway, so it need not be copied.
    const bool expects_large_frame =
        std::max(last_posted_size_, size_t{incoming_.size}) > buffer_.size();
    received = ::recv(socket_.get(), buffer_.data(),
                      expects_large_frame ? kReadAheadBytes : buffer_.size(), MSG_DONTWAIT);
  } else {
    if (posted_receive_ == nullptr) redirect_to_posted_receive();
    // Large writes are usually consecutive, so read only the start of the next frame. The rest can
    // then be received without a copy.
    std::array<iovec, 2> iov{
        {{destination_.data(), destination_.size()}, {buffer_.data(), kReadAheadBytes}}};
    msghdr message{};
    message.msg_iov = iov.data();
    message.msg_iovlen = iov.size();
    received = ::recvmsg(socket_.get(), &message, MSG_DONTWAIT);
  }
  if (received <= 0) {
    if (error_ == 0 && (received == 0 || !would_block()))
      error_ = received == 0 ? ECONNRESET : errno;
    return false;
  }
  const size_t direct_bytes = std::min(destination_.size(), static_cast<size_t>(received));
  destination_ = destination_.subspan(direct_bytes);
  if (direct_bytes != 0 && destination_.empty()) finish_frame();
  parse_frames(static_cast<size_t>(received) - direct_bytes);
  stream_bytes_ += static_cast<size_t>(received);
  return true;
}

void TcpLink::redirect_to_posted_receive() noexcept {
  if (posted_receives_ == nullptr || incoming_.region_key != 0) return;
  PostedReceives::Entry* entry =
      posted_receives_->find(incoming_.target_offset + incoming_.size, incoming_.value);
  if (entry == nullptr || entry->destination.size() < destination_.size() ||
      entry->destination.size() > incoming_.size)
    return;
  copy_bytes(entry->destination.data(), recv_buffer_.data() + entry->target_offset,
             entry->destination.size() - destination_.size());
  destination_ = entry->destination.last(destination_.size());
  posted_receive_ = entry;
}

void TcpLink::parse_frames(size_t buffered) noexcept {
  std::span<const std::byte> bytes = std::span(buffer_).first(buffered);
  const auto consume_bytes = [&](std::span<std::byte> destination) {
    const size_t count = std::min(destination.size(), bytes.size());
    copy_bytes(destination.data(), bytes.data(), count);
    bytes = bytes.subspan(count);
    return count;
  };
  while (!bytes.empty()) {
    header_received_bytes_ += consume_bytes(
        std::as_writable_bytes(std::span(&incoming_, 1)).subspan(header_received_bytes_));
    if (header_received_bytes_ != sizeof incoming_) return;
    if (const char* error = process_header()) return abort_link(error);
    destination_ = destination_.subspan(consume_bytes(destination_));
    if (destination_.empty()) finish_frame();
  }
}

const char* TcpLink::process_header() noexcept {
  const TcpFrame& frame = incoming_;
  const MemorySpan* target = &recv_buffer_;
  if (frame.region_key != 0) {
    const auto found = exports_.find(frame.region_key);
    if (found == exports_.end()) return kNotExportedError;
    target = &found->second;
  }
  const bool valid = frame.kind >= TcpFrame::kWrite && frame.kind <= TcpFrame::kAck &&
                     is_within_bounds(frame.target_offset, frame.size, target->size) &&
                     is_valid_flag_offset(frame.flag_offset, recv_buffer_.size) &&
                     frame.delivered_count >= acked_count_ &&
                     frame.delivered_count <= posted_count_;
  if (!valid) return kInvalidFrameError;
  acked_count_ = frame.delivered_count;
  posted_receive_ = nullptr;
  destination_ = {target->data() + frame.target_offset, frame.size};
  return nullptr;
}

void TcpLink::finish_frame() noexcept {
  header_received_bytes_ = 0;
  if (incoming_.kind == TcpFrame::kAck) return;
  if (posted_receive_ != nullptr) posted_receive_->delivered = true;
  store_flag(recv_buffer_.data() + incoming_.flag_offset, incoming_.value);
  ++delivered_count_;
  if (incoming_.kind == TcpFrame::kSignaledWrite ||
      delivered_count_ - ack_sent_count_ >= kMaxInFlight / 4) {
    ack_due_count_ = delivered_count_;
  }
}

}  // namespace allrail
