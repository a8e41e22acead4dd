#pragma once

#include <memory>
#include <vector>

#include "control/control_transport.h"
#include "scheduler.h"

namespace allrail::simulation {

// The control paths between all ranks.
class ControlNetwork {
 public:
  ControlNetwork(Scheduler& scheduler, size_t rank_count, Mutation mutation)
      : scheduler_(scheduler), mutation_(mutation), endpoints_(rank_count) {}

  // `neighbours` are the ranks that `rank` has a path to.
  std::unique_ptr<ControlTransport> make_transport(int rank, RankSet neighbours);
  // From now on, one message in `period` has a fault. With 0, paths are reliable and ordered.
  void set_fault_period(size_t period) { fault_period_ = period; }

 private:
  class Transport;

  struct Endpoint {
    ControlTransport::Events events;
    RankSet closed_peers = 0;
    Time last_arrival_time;  // Of the messages without a fault.
  };

  Endpoint& get_endpoint(int rank) { return endpoints_[static_cast<size_t>(rank)]; }
  Time reserve_arrival_time(int receiver);
  void transmit(int sender, int receiver, ControlMessage message);

  Scheduler& scheduler_;
  const Mutation mutation_;
  std::vector<Endpoint> endpoints_;
  size_t fault_period_ = 0;
};

}  // namespace allrail::simulation
