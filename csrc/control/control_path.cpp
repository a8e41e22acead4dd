#include "control/control_path.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include "base/bytes.h"

namespace allrail {
namespace {

constexpr size_t kMaxPayload = ControlMessage::kMaxPayload;
// A pending connect is restarted after this time, which is shorter than the SYN retransmission
// timeout.
constexpr Duration kConnectTimeout = 400ms;

// Wire format.
struct Frame {
  ControlMessage::Type type;
  uint8_t rail;
  uint8_t stage;
  uint8_t origin;
  uint16_t receiver;
  uint16_t payload_size;
  uint64_t id;
  uint64_t serial;
};

}  // namespace

ControlPath::ControlPath(int peer, ControlSpec spec, Duration ack_timeout)
    : peer_(peer), spec_(std::move(spec)), ack_timeout_(ack_timeout) {
  install_socket(connections_[0], std::move(spec_.socket));
}

void ControlPath::install_socket(Connection& connection, Fd socket) {
  // Without this timeout, TCP's retransmission back-off would stall the path long after an outage
  // has ended.
  set_socket_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(ack_timeout_ / 1ms));
  connection = {std::move(socket)};
  connect_failures_ = 0;
  refused_ = false;
  last_disconnect_ = Disconnect::kNone;
}

// Errors are handled in `receive_messages`, after it has read the data that preceded them.
void ControlPath::Connection::send_queued_bytes() {
  const ssize_t sent =
      ::send(socket.get(), outgoing.data(), outgoing.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent > 0) outgoing.erase(0, static_cast<size_t>(sent));
  if (sent < 0 && !would_block() && error == 0) error = errno;
}

bool ControlPath::send(const ControlMessage& message) {
  const std::string_view payload = std::string_view(message.payload).substr(0, kMaxPayload);
  bool became_blocked = false;
  for (Connection& connection : connections_) {
    if (!connection.socket) continue;
    const bool was_blocked = connection.is_blocked();
    std::string& outgoing = connection.outgoing;
    // A connection with this much backlog is stalled. Drop the message to bound the queue.
    if (outgoing.size() < kMaxPayload) {
      outgoing += to_bytes(Frame{message.type, message.rail, message.stage, message.origin,
                                 message.receiver, static_cast<uint16_t>(payload.size()),
                                 message.id, message.serial});
      outgoing += payload;
    }
    connection.send_queued_bytes();
    became_blocked |= !was_blocked && connection.is_blocked();
  }
  return became_blocked;
}

bool ControlPath::advance(Time now, ReceivedMessages& received) {
  for (Connection& connection : connections_) {
    if (!connection.socket) continue;
    if (connection.is_blocked()) connection.send_queued_bytes();
    receive_messages(connection, received);
  }
  return should_connect() && advance_connect(now);
}

void ControlPath::receive_messages(Connection& connection, ReceivedMessages& received) {
  std::array<char, kMaxPayload> buffer;
  const ssize_t count = ::recv(connection.socket.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (count <= 0) {
    if (count < 0 && would_block()) return;
    const int error = connection.error == 0 && count < 0 ? errno : connection.error;
    // EPIPE is a reset that followed the peer's FIN. A Unix socket never loses messages.
    if (error == 0 || error == EPIPE || spec_.remote.host.empty()) {
      last_disconnect_ = Disconnect::kEof;
    } else {
      last_disconnect_ = error == ECONNRESET ? Disconnect::kReset : Disconnect::kLost;
    }
    return connection.socket.reset();
  }
  std::string& incoming = connection.incoming.append(buffer.data(), static_cast<size_t>(count));
  while (incoming.size() >= sizeof(Frame)) {
    const auto frame = from_bytes<Frame>(incoming);
    if (frame.payload_size > kMaxPayload) {
      last_disconnect_ = Disconnect::kLost;
      return connection.socket.reset();
    }
    if (incoming.size() < sizeof frame + frame.payload_size) return;
    received.emplace_back(
        peer_, ControlMessage{frame.type, frame.rail, frame.stage, frame.id,
                              incoming.substr(sizeof frame, frame.payload_size), frame.origin,
                              static_cast<uint8_t>(frame.receiver), frame.serial});
    incoming.erase(0, sizeof frame + frame.payload_size);
  }
}

bool ControlPath::advance_connect(Time now) {
  if (now >= next_connect_time_) {
    if (async_connect_) refused_ = false;
    async_connect_.emplace(spec_.local, spec_.remote, spec_.tokens);
    next_connect_time_ = now + kConnectTimeout;
  }
  const int result = async_connect_ ? async_connect_->advance() : EAGAIN;
  if (result == EAGAIN) return false;
  if (result == 0) {
    install_socket(connections_[0], std::move(async_connect_->socket));
  } else {
    refused_ = result == ECONNREFUSED;
    connect_failures_ = std::min(connect_failures_ + 1, 6);
  }
  async_connect_.reset();
  next_connect_time_ = now + 5ms * (1 << connect_failures_);
  return result == 0;
}

bool ControlPath::try_accept(const std::string& token, Fd& socket) {
  if (!spec_.tokens.matches_remote(token) || !Acceptor::send_reply(socket, spec_.tokens))
    return false;
  // A pending outgoing connect is not cancelled, since the peer may already have accepted it.
  install_socket(connections_[1], std::move(socket));
  return true;
}

void ControlPath::append_pollfds(std::vector<pollfd>& events, Time& deadline) const {
  for (const Connection& connection : connections_) {
    const auto mask = static_cast<short>(connection.is_blocked() ? POLLIN | POLLOUT : POLLIN);
    if (connection.socket) events.push_back({connection.socket.get(), mask, 0});
  }
  if (async_connect_) events.push_back(async_connect_->get_pollfd());
  if (should_connect()) deadline = std::min(deadline, next_connect_time_);
}

void ControlPath::close() {
  spec_.remote.host.clear();
  for (Connection& connection : connections_) connection.socket.reset();
  async_connect_.reset();
}

}  // namespace allrail
