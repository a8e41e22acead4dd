#pragma once

#include <optional>
#include <vector>

#include "base/clock.h"
#include "net/handshake.h"

namespace allrail {

// Establishes a set of authenticated connections concurrently. Each is identified by the index that
// `add_accept` or `add_connect` returned. Pending connections time out once no connection has been
// established for the longest of their timeouts.
class Connector {
 public:
  // Returns the port. Calls with equal addresses share one listener.
  uint16_t listen(const SocketAddress& local);
  // Registers an incoming connection: the first client that sends `tokens.remote_token` is
  // accepted.
  size_t add_accept(ConnectionTokens tokens, Duration timeout);
  size_t add_connect(const SocketAddress& local, const SocketAddress& remote,
                     ConnectionTokens tokens, Duration timeout);
  // Blocks until every connection is established, has failed or has timed out. Closes the
  // listeners.
  void connect_all();
  // Throws std::system_error if connection `index` was not established.
  Fd take_socket(size_t index);

 private:
  struct Connection {
    Duration timeout;
    ConnectionTokens tokens{};
    std::optional<AsyncConnect> async_connect{};
    int result = EAGAIN;
    Fd socket{};
  };

  Acceptor acceptor_;
  std::vector<std::pair<SocketAddress, uint16_t>> listen_ports_;
  std::vector<Connection> connections_;
};

}  // namespace allrail
