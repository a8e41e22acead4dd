#pragma once

#include "link/tcp/tcp_connector.h"

namespace allrail {

// Returns a function that reconnects a TcpLink whose ends share no secret, so that only the nonces
// in their offers authenticate them. Exactly one end must set `is_listener`.
inline ReconnectFunction make_tcp_reconnect(const SocketAddress& local, const SocketAddress& remote,
                                            bool is_listener, const MemorySpan& recv_buffer) {
  const std::string secret(ConnectionTokens::kSize, '\0');
  return make_reconnect_function(std::make_shared<TcpConnector>(
      SocketConnector(local, remote, is_listener, {secret, secret}), recv_buffer));
}

}  // namespace allrail
