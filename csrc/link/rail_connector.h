#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "link/link.h"
#include "net/connector.h"

namespace allrail {

// Creates the links of one end of one rail, at start-up and on each reconnect. Constructing it
// needs no device, address or peer. Not thread-safe.
//
// In an attempt, both ends call make_offer, exchange the offers, and call begin_connect,
// Connector::connect_all and finish_connect. Many rails can share that Connector and its
// listeners. Each step throws on failure.
class RailConnector {
 public:
  RailConnector() = default;
  RailConnector(const RailConnector&) = delete;
  RailConnector& operator=(const RailConnector&) = delete;
  virtual ~RailConnector() = default;

  virtual std::string make_offer(Connector& connector) = 0;
  // May block for about a second. `timeout` is for Connector::connect_all.
  virtual void begin_connect(Connector& connector, std::string_view remote_offer,
                             Duration timeout) = 0;
  virtual std::unique_ptr<Link> finish_connect(Connector& connector) = 0;
  // Releases the resources of an unfinished attempt.
  virtual void cancel_attempt() noexcept {}
};

// Returns a function that runs one attempt of `rail_connector`.
ReconnectFunction make_reconnect_function(std::shared_ptr<RailConnector> rail_connector);

}  // namespace allrail
