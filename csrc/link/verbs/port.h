// Queries of devices and their ports.
#pragma once

#include <string>
#include <vector>

#include "link/verbs/library.h"

namespace allrail {

struct GidEntry {
  int index;
  std::string gid;   // As an IPv6 address.
  int roce_version;  // 0 on InfiniBand.
  unsigned interface_index;
};

// Links work only on InfiniBand and RoCE. iWARP needs a connection manager, and other transports,
// such as EFA, have no reliable-connected queue pairs.
enum class LinkLayer : uint8_t { kInfiniband, kRoce, kIwarp, kOther };

struct PortInfo {
  int port_num;
  bool active;
  LinkLayer link_layer;
  bool requires_grh;  // Every packet needs a global route header, as is usual under SR-IOV.
  int lid;
  int mtu;
  uint32_t max_message_size;
  double nominal_gbps;  // The nominal rate, or 0 if it is unknown.
  uint16_t default_pkey_index;
  std::vector<GidEntry> gids;
};

// The devices that have both a provider and a device node.
std::vector<std::string> list_verbs_devices();
VerbsHandle<ibv_context> open_context(const std::string& device);
PortInfo query_port(ibv_context* context, uint8_t port_num);
std::vector<PortInfo> query_ports(const std::string& device);

LinkLayer classify_link_layer(ibv_transport_type transport, uint8_t link_layer);
// Whether `pkey`, in host byte order, is a valid P_Key with full membership. Two limited members
// of a partition cannot reach each other.
constexpr bool is_full_member(uint16_t pkey) { return pkey > 0x8000; }

}  // namespace allrail
