#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/fd.h"

namespace allrail {

// Inclusive. {0, 0} lets the kernel choose.
using PortRange = std::pair<uint16_t, uint16_t>;

struct SocketAddress {
  std::string host;  // A numeric IP address, or "@name" for an abstract Unix socket.
  uint16_t port = 0;
  // If set, SO_BINDTODEVICE forces this interface regardless of routes.
  std::string device{};
  PortRange listen_ports{};  // The ports that a listener may bind if `port` is 0.

  bool operator==(const SocketAddress&) const = default;
};

// All sockets are non-blocking streams that close on exec.
Fd listen_on(const SocketAddress& local);
uint16_t get_bound_port(const Fd& socket);
// The socket becomes writable once the connect has succeeded or failed.
Fd start_connect(const SocketAddress& local, const SocketAddress& remote);

// Best effort: errors are ignored, since a socket family or kernel may lack `option`.
inline void set_socket_option(const Fd& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof value);
}

struct InterfaceAddress {
  std::string interface;
  unsigned index;
  bool running;
  // In CIDR notation, as in "192.0.2.1/24". Empty in each interface's link-layer entry.
  std::string address;
};

std::vector<InterfaceAddress> list_interface_addresses();

}  // namespace allrail
