#include "link/rail_connector.h"

namespace allrail {

ReconnectFunction make_reconnect_function(std::shared_ptr<RailConnector> rail_connector) {
  return [rail = std::move(rail_connector)](const ExchangeFunction& exchange) {
    // Shorter than the SYN retransmission timeout, so a new attempt detects a restored path sooner.
    constexpr Duration kConnectTimeout = 300ms;
    try {
      Connector connector;
      const std::string remote_offer = exchange(rail->make_offer(connector));
      rail->begin_connect(connector, remote_offer, kConnectTimeout);
      connector.connect_all();
      return rail->finish_connect(connector);
    } catch (const std::exception&) {
      rail->cancel_attempt();
      throw;
    }
  };
}

}  // namespace allrail
