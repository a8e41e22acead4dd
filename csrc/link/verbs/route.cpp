#include "link/verbs/route.h"

#include <arpa/inet.h>

#include <algorithm>
#include <tuple>

namespace allrail {
namespace {

constexpr uint8_t kHopLimit = 64;
constexpr uint32_t kFlowLabelMask = (1U << 20) - 1;
constexpr ptrdiff_t kSubnetPrefixSize = 8;

std::array<uint8_t, 16> parse_gid(const std::string& text) {
  std::array<uint8_t, 16> gid{};
  if (::inet_pton(AF_INET6, text.c_str(), gid.data()) != 1)
    throw_errno(concat("parsing gid='", text, "'"), EINVAL);
  return gid;
}

}  // namespace

const GidEntry& select_gid(const PortInfo& port, const GidSelector& selector) {
  const auto is_match = [&](const GidEntry& entry) {
    return selector.gid.empty() || (parse_gid(entry.gid) == parse_gid(selector.gid) &&
                                    entry.roce_version == selector.roce_version);
  };
  const auto best = std::ranges::max_element(port.gids, {}, [&](const GidEntry& entry) {
    return std::tuple(is_match(entry), entry.index == selector.preferred_index, entry.roce_version,
                      entry.gid.starts_with("::ffff:"));
  });
  if (best == port.gids.end() || !is_match(*best))
    throw_errno("the address is not in the GID table", EADDRNOTAVAIL);
  return *best;
}

PortAddress make_port_address(const PortInfo& port, const GidEntry& gid) {
  return {parse_gid(gid.gid), static_cast<uint32_t>(port.mtu),
          static_cast<uint16_t>(port.link_layer == LinkLayer::kInfiniband ? port.lid : 0),
          port.requires_grh};
}

ibv_ah_attr make_ah_attr(uint8_t port, const VerbsRoute& route) {
  const auto& [local, remote] = std::tie(route.local, route.remote);
  ibv_ah_attr ah_attr{};
  ah_attr.port_num = port;
  ah_attr.sl = route.service_level;
  ah_attr.dlid = remote.lid;
  if (remote.lid != 0 && local.requires_grh == 0 && remote.requires_grh == 0 &&
      std::equal(local.gid.begin(), local.gid.begin() + kSubnetPrefixSize, remote.gid.begin()))
    return ah_attr;
  ah_attr.is_global = 1;
  ah_attr.grh.sgid_index = route.gid_index;
  ah_attr.grh.hop_limit = kHopLimit;
  ah_attr.grh.traffic_class = route.traffic_class;
  ah_attr.grh.flow_label = route.flow_label & kFlowLabelMask;
  std::ranges::copy(remote.gid, ah_attr.grh.dgid.raw);
  return ah_attr;
}

}  // namespace allrail
