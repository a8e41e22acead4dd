#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/flag.h"
#include "link/rail_connector.h"
#include "link/verbs/device_cache.h"
#include "link/verbs/verbs_link.h"

namespace allrail {

struct VerbsOptions {
  std::string device;
  uint8_t port = 1;
  GidSelector gid{};
  std::optional<uint16_t> pkey_index{};  // By default, the port's first full-member P_Key.
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  // Of the first attempt. Later ones keep its low bits, by which rails on one bond should differ.
  uint32_t flow_label = 0;
  ProtectionDomain domain = ProtectionDomain::kGroups;
  OrderingMode mode = OrderingMode::kOrdered;
};

// Each attempt opens the device by name and queries the port, so a rail can follow a device that is
// removed and added again. All that it needs to know of the remote end is in that end's offer.
class VerbsConnector final : public RailConnector {
 public:
  // `devices` must outlive the connector.
  VerbsConnector(VerbsDeviceCache& devices, VerbsOptions options, MemorySpan recv_buffer)
      : devices_(devices), options_(std::move(options)), recv_buffer_(std::move(recv_buffer)) {}

  // The first part of make_offer, for a caller that reports its errors separately.
  std::shared_ptr<VerbsDevice> register_arena();
  // The GID index of the latest link. Thread-safe.
  const std::shared_ptr<Counter>& get_gid_index() const { return gid_index_; }

  std::string make_offer(Connector& connector) override;
  void begin_connect(Connector& connector, std::string_view remote_offer,
                     Duration timeout) override;
  std::unique_ptr<Link> finish_connect(Connector& connector) override;
  void cancel_attempt() noexcept override { link_.reset(), is_connected_ = false; }

 private:
  VerbsDeviceCache& devices_;
  const VerbsOptions options_;
  const MemorySpan recv_buffer_;
  const std::shared_ptr<Counter> gid_index_ = std::make_shared<Counter>();
  // Kept between attempts, since registering can take longer than the peer waits for an offer.
  std::optional<ArenaRegistration> arena_;
  uint32_t attempt_count_ = 0;
  VerbsRoute route_{};
  std::unique_ptr<VerbsLink> link_;
  bool is_connected_ = false;
};

}  // namespace allrail
