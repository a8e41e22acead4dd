// Addressing: which GID a queue pair uses, and how its packets reach the remote port.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "link/verbs/port.h"

namespace allrail {

// Identifies a local GID by value, because an address that is removed and added again may get
// another index.
struct GidSelector {
  // As an IPv6 address. If it is empty, any GID matches, and RoCE v2 and then IPv4 are preferred.
  std::string gid{};
  int roce_version = 0;
  std::optional<int> preferred_index{};  // Decides between several matches.
};

// Wire format.
struct PortAddress {
  std::array<uint8_t, 16> gid;
  uint32_t mtu;
  uint16_t lid;  // 0 on RoCE.
  uint16_t requires_grh;
};

struct VerbsRoute {
  uint8_t gid_index;  // Index into the local GID table.
  PortAddress local;
  PortAddress remote;
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  // 20 bits. RoCE v2 derives the UDP source port from it, by which bonds and switches choose a
  // path.
  uint32_t flow_label = 0;
};

// Throws if no GID of `port` matches.
const GidEntry& select_gid(const PortInfo& port, const GidSelector& selector);
PortAddress make_port_address(const PortInfo& port, const GidEntry& gid);
// RoCE is addressed by GID. InfiniBand is addressed by LID, and also by GID if either port requires
// that or their subnet prefixes differ.
ibv_ah_attr make_ah_attr(uint8_t port, const VerbsRoute& route);

}  // namespace allrail
