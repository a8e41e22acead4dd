#include "link/verbs/verbs_connector.h"

#include "base/random.h"
#include "net/socket_connector.h"

namespace allrail {
namespace {

// Each attempt has another flow label, so that a rail does not stay on a broken ECMP path.
constexpr uint32_t kFlowLabelStride = 64;

// Wire format.
struct VerbsOffer {
  QueuePairAddress queue_pair;
  PortAddress port;
};

}  // namespace

std::shared_ptr<VerbsDevice> VerbsConnector::register_arena() {
  std::shared_ptr<VerbsDevice> device = devices_.open_device(options_.device);
  arena_ = ArenaRegistration(*device, recv_buffer_.memory, options_.domain, options_.mode);
  return device;
}

std::string VerbsConnector::make_offer(Connector& /*connector*/) {
  cancel_attempt();
  std::shared_ptr<VerbsDevice> device = register_arena();
  const PortInfo port = query_port(device->get_context(), options_.port);
  if (!port.active) throw_errno("the port is down", ENETDOWN);
  if (port.link_layer != LinkLayer::kInfiniband && port.link_layer != LinkLayer::kRoce)
    throw_errno("the port is neither InfiniBand nor RoCE", EPROTONOSUPPORT);
  const GidEntry& gid = select_gid(port, options_.gid);
  route_ = {.gid_index = static_cast<uint8_t>(gid.index),
            .local = make_port_address(port, gid),
            .remote = {},
            .traffic_class = options_.traffic_class,
            .service_level = options_.service_level,
            .flow_label = options_.flow_label + kFlowLabelStride * attempt_count_++};
  link_ = std::make_unique<VerbsLink>(
      VerbsEndpoint{std::move(device), options_.port,
                    options_.pkey_index.value_or(port.default_pkey_index), recv_buffer_,
                    options_.domain, options_.mode},
      generate_random<uint32_t>());
  return to_bytes(VerbsOffer{link_->get_address(), route_.local});
}

void VerbsConnector::begin_connect(Connector& /*connector*/, std::string_view remote_offer,
                                   Duration /*timeout*/) {
  if (!link_ || is_connected_) throw_argument_error("begin_connect must follow make_offer");
  const auto offer = parse_offer<VerbsOffer>(remote_offer);
  route_.remote = offer.port;
  link_->connect(route_, offer.queue_pair);
  is_connected_ = true;
}

std::unique_ptr<Link> VerbsConnector::finish_connect(Connector& /*connector*/) {
  if (!std::exchange(is_connected_, false))
    throw_argument_error("finish_connect was called before begin_connect");
  gid_index_->set(route_.gid_index);
  return std::move(link_);
}

}  // namespace allrail
