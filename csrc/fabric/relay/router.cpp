#include "fabric/relay/router.h"

#include "base/bytes.h"

namespace allrail {
namespace {

// Incoming frames raise no event, so between calls the progress thread polls for them. The interval
// grows with the time since the last frame.
constexpr Duration kMinPollInterval = 200us;
constexpr Duration kMaxPollInterval = 2ms;
constexpr Duration kDrainRetryInterval = 2ms;

}  // namespace

Router::Router(int rank, const std::vector<RankSet>& neighbours, const Channels& channels,
               ControlPlane& control)
    : rank_(rank), channels_(channels), control_(control), relay_(rank) {
  for (const RankSet rank_neighbours : neighbours) {
    cabling_.add_neighbours(static_cast<int>(reports_.size()), rank_neighbours);
    reports_.push_back({0, rank_neighbours, 0});
  }
}

bool Router::poll() noexcept {
  const bool progressed = relay_.poll();
  progressed_ |= progressed;
  return progressed;
}

void Router::handle_message(int sender, const ControlMessage& message) {
  if (message.type == ControlMessage::Type::kDrainRequest) closing_peers_ |= make_rank_mask(sender);
  if (message.type == ControlMessage::Type::kDrainResponse)
    drained_peers_ |= make_rank_mask(sender);
  if (message.type != ControlMessage::Type::kHeartbeat) return;
  const auto report = from_bytes<LinkStateReport>(message.payload);
  control_.mark_dead(report.dead);
  const std::scoped_lock lock(mutex_);
  if (LinkStateReport& stored_report = reports_[static_cast<size_t>(sender)];
      report.version > stored_report.version) {
    stored_report = report;
    changed_ = true;
  }
}

Time Router::run_maintenance(Time now) {
  RankSet neighbours = 0;
  RankSet alive = 0;
  RankSet dead = 0;
  for (int peer = 0; peer < static_cast<int>(channels_.size()); ++peer) {
    if (peer == rank_) continue;
    const PeerStatus status = control_.get_peer_status(peer);
    if (status.state == PeerState::kAlive) alive |= make_rank_mask(peer);
    if (status.state == PeerState::kAlive &&
        channels_[static_cast<size_t>(peer)]->has_direct_rail())
      neighbours |= make_rank_mask(peer);
    if (status.state == PeerState::kDead && status.exit_time != Time::max())
      dead |= make_rank_mask(peer);
  }
  update_local_report(neighbours, dead);
  if (changed_.exchange(false)) update_routes();
  reachable_ = cabling_.find_reachable_ranks(rank_, alive);
  for (int round = 0; round < Channel::kMaxPollRounds && poll(); ++round) {
    for (const auto& channel : channels_) {
      if (channel) channel->poll();
    }
  }
  // This also serves as the relay's ping: a zero-copy send may be waiting for the ACK.
  if (relay_.request_acks(reachable_)) {
    for_each_rank(closing_peers_.exchange(0), [&](int peer) {
      control_.send(peer, {.type = ControlMessage::Type::kDrainResponse});
    });
  }
  if (std::exchange(progressed_, false)) last_progress_time_ = now;
  // Writes first sent on a multi-hop route complete as frames, even after the direct rail is
  // restored.
  const bool busy =
      has_multi_hop_routes_ || closing_peers_ != 0 || now - last_progress_time_ < 100ms;
  return now +
         (busy ? std::clamp((now - last_progress_time_) / 16, kMinPollInterval, kMaxPollInterval)
               : 1s);
}

void Router::update_local_report(RankSet neighbours, RankSet dead) {
  const std::scoped_lock lock(mutex_);
  LinkStateReport& local_report = reports_[static_cast<size_t>(rank_)];
  if (local_report.neighbours == neighbours && local_report.dead == dead) return;
  local_report = {local_report.version + 1, neighbours, dead};
  changed_ = true;
  control_.set_report(to_bytes(local_report));
}

void Router::update_routes() {
  Topology topology;
  std::unique_lock lock(mutex_);
  for (size_t rank = 0; rank < reports_.size(); ++rank) {
    topology.add_neighbours(static_cast<int>(rank), reports_[rank].neighbours);
    cabling_.add_neighbours(static_cast<int>(rank), reports_[rank].neighbours);
  }
  const RankSet advertised_neighbours = reports_[static_cast<size_t>(rank_)].neighbours;
  lock.unlock();
  routed_ = relay_.update_routes(topology, advertised_neighbours);
  relayed_ = routed_ & ~topology.get_neighbours(rank_);
  has_multi_hop_routes_ = topology.has_multi_hop_routes();
  for (size_t index = 0; index < channels_.size(); ++index) {
    const auto peer = static_cast<int>(index);
    if (peer == rank_) continue;
    channels_[index]->set_routed((routed_ & make_rank_mask(peer)) != 0);
    first_hops_[index] = (relayed_ & make_rank_mask(peer)) != 0 ? relay_.get_first_hops(peer) : 0;
  }
}

// A rank that has finished a collective has received every peer's last step, so the peers have also
// posted their last steps to each other.
bool Router::can_close(Time now) {
  const bool all_acked = relay_.request_acks(reachable_);
  const bool may_relay = has_multi_hop_routes_ || (reachable_ & ~routed_) != 0;
  if (!may_relay || (reachable_ & ~drained_peers_) == 0) return all_acked;
  if (now >= next_drain_request_) {
    control_.send_to_all({.type = ControlMessage::Type::kDrainRequest});
    next_drain_request_ = now + kDrainRetryInterval;
  }
  return false;
}

}  // namespace allrail
