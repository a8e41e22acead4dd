#include "net/socket.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <array>
#include <bit>
#include <memory>
#include <span>

#include "base/error.h"
#include "base/random.h"

namespace allrail {
namespace {

struct RawAddress {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
    sockaddr_un local{};
  };
  socklen_t size = sizeof local;
};

RawAddress parse_address(const SocketAddress& address) {
  RawAddress raw;
  const std::string& host = address.host;
  if (host.starts_with('@')) {
    raw.local.sun_family = AF_UNIX;
    const size_t length = host.copy(raw.local.sun_path + 1, sizeof raw.local.sun_path - 1, 1);
    raw.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  } else if (::inet_pton(AF_INET, host.c_str(), &raw.v4.sin_addr) == 1) {
    raw.v4.sin_family = AF_INET;
    raw.v4.sin_port = htons(address.port);
  } else if (::inet_pton(AF_INET6, host.c_str(), &raw.v6.sin6_addr) == 1) {
    raw.v6.sin6_family = AF_INET6;
    raw.v6.sin6_port = htons(address.port);
  } else {
    throw_errno(concat("'", host, "' is not an IP address"), EINVAL);
  }
  return raw;
}

// BBR underestimates the bandwidth from the idle periods between a collective's bursts, and paces
// the bursts to that rate. Reno is the only alternative that needs no privilege. Any other
// congestion control that the host configures is kept.
void replace_bbr_with_reno(const Fd& socket) {
  std::array<char, 16> name{};
  socklen_t size = name.size();
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &size);
  if (std::string_view(name.data(), 3) == "bbr")
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

Fd open_socket(const RawAddress& raw, const std::string& device) {
  Fd fd(check_syscall(::socket(raw.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                      "opening a socket"));
  set_socket_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  replace_bbr_with_reno(fd);
  // A link's ACK frames queue behind its data, so a long send queue would delay them and make the
  // peer underestimate the rail's rate.
  set_socket_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 256 << 10);
  if (!device.empty()) {
    check_syscall(::setsockopt(fd.get(), SOL_SOCKET, SO_BINDTODEVICE, device.c_str(),
                               static_cast<socklen_t>(device.size())),
                  "binding to the interface");
  }
  return fd;
}

std::span<const uint8_t> get_ip_bytes(const sockaddr* address, int family) {
  if (family == AF_INET) {
    return {
        reinterpret_cast<const uint8_t*>(&reinterpret_cast<const sockaddr_in*>(address)->sin_addr),
        4};
  }
  return reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr.s6_addr;
}

std::string format_address(const ifaddrs& entry) {
  const int family = entry.ifa_addr != nullptr ? entry.ifa_addr->sa_family : AF_UNSPEC;
  if (family != AF_INET && family != AF_INET6) return "";
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(family, get_ip_bytes(entry.ifa_addr, family).data(), text.data(), text.size());
  int prefix = 0;
  for (const uint8_t byte : get_ip_bytes(entry.ifa_netmask, family)) prefix += std::popcount(byte);
  return concat(text.data(), "/", prefix);
}

Fd open_listener(const SocketAddress& local) {
  const RawAddress raw = parse_address(local);
  Fd fd = open_socket(raw, local.device);
  // Connections accepted by an earlier listener on a fixed port must not reserve it.
  if (local.port != 0) set_socket_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  check_syscall(::bind(fd.get(), &raw.any, raw.size), "bind");
  check_syscall(::listen(fd.get(), SOMAXCONN), "listen");
  return fd;
}

}  // namespace

Fd listen_on(const SocketAddress& local) {
  const auto [first, last] = local.listen_ports;
  if (first == 0 || local.port != 0 || local.host.starts_with('@')) return open_listener(local);
  // A random first port makes it unlikely that the port of a rank that just died is reused
  // immediately.
  const uint32_t count = last - first + 1U;
  const uint32_t start = generate_random<uint32_t>() % count;
  for (uint32_t index = 0; index < count; ++index) {
    try {
      return open_listener(
          {local.host, static_cast<uint16_t>(first + (start + index) % count), local.device});
    } catch (const std::system_error& error) {
      if (error.code().value() != EADDRINUSE) throw;
    }
  }
  throw_errno(concat("listening on ", local.host, ", ports ", first, "-", last), EADDRINUSE);
}

uint16_t get_bound_port(const Fd& socket) {
  RawAddress raw;
  check_syscall(::getsockname(socket.get(), &raw.any, &raw.size), "getsockname");
  return raw.any.sa_family == AF_UNIX ? 0 : ntohs(raw.v4.sin_port);
}

Fd start_connect(const SocketAddress& local, const SocketAddress& remote) {
  const RawAddress remote_address = parse_address(remote);
  Fd fd = open_socket(remote_address, local.device);
  if (remote_address.any.sa_family != AF_UNIX) {
    const RawAddress local_address = parse_address(local);
    set_socket_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    check_syscall(::bind(fd.get(), &local_address.any, local_address.size), "bind");
  }
  if (::connect(fd.get(), &remote_address.any, remote_address.size) < 0 && errno != EINPROGRESS)
    throw_errno("connect");
  return fd;
}

std::vector<InterfaceAddress> list_interface_addresses() {
  ifaddrs* first = nullptr;
  check_syscall(::getifaddrs(&first), "listing network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<InterfaceAddress> addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::string name = entry->ifa_name;
    // The address that scripts/route-ring adds. Its packets cross cables that are rails already.
    if (name == "lo:ring") continue;
    name = name.substr(0, name.find(':'));  // "eth0:1" labels an address of eth0.
    addresses.push_back({name, ::if_nametoindex(name.c_str()),
                         (entry->ifa_flags & IFF_RUNNING) != 0, format_address(*entry)});
  }
  return addresses;
}

}  // namespace allrail
