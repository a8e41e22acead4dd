#include "link/verbs/port.h"

#include <arpa/inet.h>

#include <array>
#include <bit>

namespace allrail {
namespace {

VerbsHandle<ibv_device*> get_device_list() {
  return make_verbs_handle(get_verbs().ibv_get_device_list_(nullptr), "ibv_get_device_list");
}

double compute_nominal_gbps(const ibv_port_attr& port) {
  // active_width and active_speed each have one bit set. The tables are indexed by that bit.
  static constexpr std::array<double, 9> kLanes{1, 4, 8, 12, 2, 0, 0, 0, 0};
  static constexpr std::array<double, 9> kLaneRates{2.5, 5, 10, 10, 14, 25, 50, 100, 0};
  return kLanes.at(static_cast<size_t>(std::countr_zero(port.active_width))) *
         kLaneRates.at(static_cast<size_t>(std::countr_zero(port.active_speed)));
}

std::vector<GidEntry> query_gids(ibv_context* context, uint8_t port, int table_size) {
  std::vector<GidEntry> gids;
  for (int index = 0; index < table_size; ++index) {
    ibv_gid_entry entry{};
    // GID tables are sparse: empty entries and those of other network namespaces fail the query.
    if (get_verbs()._ibv_query_gid_ex_(context, port, static_cast<uint32_t>(index), &entry, 0,
                                       sizeof entry) != 0) {
      continue;
    }
    std::array<char, INET6_ADDRSTRLEN> text{};
    ::inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size());
    static_assert(IBV_GID_TYPE_IB == 0 && IBV_GID_TYPE_ROCE_V1 == 1 && IBV_GID_TYPE_ROCE_V2 == 2);
    gids.push_back({index, text.data(), static_cast<int>(entry.gid_type), entry.ndev_ifindex});
  }
  return gids;
}

// Returns the index of the first full-member P_Key, or 0 if there is none.
uint16_t find_default_pkey_index(ibv_context* context, uint8_t port, uint16_t table_size) {
  for (uint16_t index = 0; index < table_size; ++index) {
    __be16 pkey = 0;
    if (get_verbs().ibv_query_pkey_(context, port, index, &pkey) == 0 &&
        is_full_member(ntohs(pkey)))
      return index;
  }
  return 0;
}

}  // namespace

std::vector<std::string> list_verbs_devices() {
  std::vector<std::string> names;
  const auto list = get_device_list();
  for (ibv_device** device = list.get(); *device != nullptr; ++device) {
    names.emplace_back((*device)->name);
  }
  return names;
}

VerbsHandle<ibv_context> open_context(const std::string& device) {
  const auto list = get_device_list();
  for (ibv_device** entry = list.get(); *entry != nullptr; ++entry) {
    if (device == (*entry)->name)
      return make_verbs_handle(get_verbs().ibv_open_device_(*entry), "ibv_open_device");
  }
  throw_errno("ibv_open_device", ENODEV);
}

LinkLayer classify_link_layer(ibv_transport_type transport, uint8_t link_layer) {
  if (transport == IBV_TRANSPORT_IWARP) return LinkLayer::kIwarp;
  if (transport != IBV_TRANSPORT_IB) return LinkLayer::kOther;
  // Old InfiniBand drivers report IBV_LINK_LAYER_UNSPECIFIED.
  return link_layer == IBV_LINK_LAYER_ETHERNET ? LinkLayer::kRoce : LinkLayer::kInfiniband;
}

PortInfo query_port(ibv_context* context, uint8_t port_num) {
  ibv_port_attr port{};
  check_verb(get_verbs().ibv_query_port_(context, port_num,
                                         reinterpret_cast<_compat_ibv_port_attr*>(&port)),
             "ibv_query_port");
  return {port_num,
          port.state == IBV_PORT_ACTIVE,
          classify_link_layer(context->device->transport_type, port.link_layer),
          (port.flags & IBV_QPF_GRH_REQUIRED) != 0,
          port.lid,
          128 << port.active_mtu,
          port.max_msg_sz,
          compute_nominal_gbps(port),
          find_default_pkey_index(context, port_num, port.pkey_tbl_len),
          query_gids(context, port_num, port.gid_tbl_len)};
}

std::vector<PortInfo> query_ports(const std::string& device) {
  const auto context = open_context(device);
  ibv_device_attr attributes{};
  check_verb(get_verbs().ibv_query_device_(context.get(), &attributes), "ibv_query_device");
  std::vector<PortInfo> ports;
  for (int port_num = 1; port_num <= attributes.phys_port_cnt; ++port_num) {
    ports.push_back(query_port(context.get(), static_cast<uint8_t>(port_num)));
  }
  return ports;
}

}  // namespace allrail
