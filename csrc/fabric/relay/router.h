// Link-state routing for a group that relays. Each rank's heartbeats list the neighbours that it
// has a rail to, and every rank computes its own routes from these reports.
#pragma once

#include <mutex>

#include "control/control_plane.h"
#include "fabric/relay/relay.h"

namespace allrail {

// Requires the progress lock unless noted otherwise.
class Router {
 public:
  using Channels = std::vector<std::unique_ptr<Channel>>;

  // `neighbours` is indexed by rank and gives the topology at start-up.
  Router(int rank, const std::vector<RankSet>& neighbours, const Channels& channels,
         ControlPlane& control);

  Relay& get_relay() { return relay_; }
  // The peers that have a route but no direct rail.
  RankSet get_relayed_peers() const { return relayed_; }
  bool poll() noexcept;
  // Updates the link state report and the routes, forwards frames and responds to drain requests.
  // Returns the time of its next call.
  Time run_maintenance(Time now);
  // Returns whether no relayed write in flight could still need this rank. Sends kDrainRequest
  // until every reachable peer has confirmed that.
  bool can_close(Time now);

  // The next two methods are thread-safe.
  void handle_message(int sender, const ControlMessage& message);
  RankSet get_first_hops(int peer) const { return first_hops_[static_cast<size_t>(peer)]; }

 private:
  // Wire format.
  struct LinkStateReport {
    // Incremented on each change, so that a reverted change is still detected.
    uint64_t version;
    RankSet neighbours;
    RankSet dead;  // Informs ranks that have no control connection to the dead peers.
  };

  void update_local_report(RankSet neighbours, RankSet dead);
  void update_routes();

  const int rank_;
  const Channels& channels_;
  ControlPlane& control_;
  Relay relay_;
  Topology cabling_;  // Every edge that has ever been up.
  // The live peers that have a route, or will have one when the rails that are down return.
  RankSet reachable_ = 0;
  RankSet routed_ = 0;
  RankSet relayed_ = 0;
  bool has_multi_hop_routes_ = false;
  bool progressed_ = false;
  Time last_progress_time_;
  Time next_drain_request_;
  std::array<std::atomic<RankSet>, kMaxRelayRanks> first_hops_{};
  std::atomic<RankSet> closing_peers_ = 0;
  std::atomic<RankSet> drained_peers_ = 0;
  std::atomic<bool> changed_ = true;
  std::mutex mutex_;
  std::vector<LinkStateReport> reports_;  // Guarded by `mutex_`.
};

}  // namespace allrail
