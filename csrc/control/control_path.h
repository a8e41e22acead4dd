#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "control/control_transport.h"
#include "net/handshake.h"

namespace allrail {

struct ControlSpec {
  Fd socket;
  // Addresses and tokens for reconnecting to the peer's listener. A path with an empty
  // `remote.host` is never reconnected.
  SocketAddress local{};
  SocketAddress remote{};
  ConnectionTokens tokens{};
};

// One network path for control messages to one peer. An end without a connection reconnects. Both
// ends may do so at the same time, so a path holds up to one outgoing and one accepted connection.
class ControlPath {
 public:
  // A connection is closed when sent data stays unacknowledged for `ack_timeout`.
  ControlPath(int peer, ControlSpec spec, Duration ack_timeout);

  int get_peer() const { return peer_; }
  bool is_connected() const { return connections_[0].socket || connections_[1].socket; }
  bool is_connecting() const { return async_connect_.has_value(); }
  // Whether the path is disconnected, and the last connect was refused or it cannot reconnect.
  bool is_refused() const { return !is_connected() && (refused_ || spec_.remote.host.empty()); }
  // How the last connection ended. `kNone` once a new one is established.
  Disconnect get_last_disconnect() const { return last_disconnect_; }

  // Returns whether this message is the first to wait for space in a socket's send buffer.
  bool send(const ControlMessage& message);
  // Sends queued bytes, receives messages and reconnects if necessary. Returns whether a new
  // connection was established.
  bool advance(Time now, ReceivedMessages& received);
  // Takes ownership of `socket` if `token` identifies this path's peer.
  bool try_accept(const std::string& token, Fd& socket);
  // Also lowers `deadline` to the time at which `advance` must next be called.
  void append_pollfds(std::vector<pollfd>& events, Time& deadline) const;
  // Closes the path permanently.
  void close();

 private:
  struct Connection {
    bool is_blocked() const { return !outgoing.empty() && error == 0; }
    void send_queued_bytes();

    Fd socket;
    std::string incoming{};
    std::string outgoing{};
    int error = 0;  // The kernel reports a socket error once, to `send` or to `recv`.
  };

  bool should_connect() const {
    return async_connect_ || (!is_connected() && !spec_.remote.host.empty());
  }
  void install_socket(Connection& connection, Fd socket);
  void receive_messages(Connection& connection, ReceivedMessages& received);
  bool advance_connect(Time now);

  int peer_;
  ControlSpec spec_;
  Duration ack_timeout_;
  std::array<Connection, 2> connections_;
  std::optional<AsyncConnect> async_connect_;
  Time next_connect_time_;
  int connect_failures_ = 0;
  bool refused_ = false;
  Disconnect last_disconnect_ = Disconnect::kNone;
};

}  // namespace allrail
