#include "control/control_plane.h"

namespace allrail {
namespace {

constexpr RankSet kAllPeers = ~RankSet{0};

}  // namespace

ControlPlane::ControlPlane(Runtime& runtime, std::unique_ptr<ControlTransport> transport, int rank,
                           size_t rank_count, Duration peer_timeout, bool flooding)
    : runtime_(runtime),
      rank_(rank),
      flooding_(flooding),
      peer_timeout_(peer_timeout),
      heartbeat_interval_(std::min<Duration>(peer_timeout / 10, 200ms)),
      transport_(std::move(transport)),
      peers_(rank_count) {
  peers_[static_cast<size_t>(rank)].state = PeerState::kClosed;
}

bool ControlPlane::process_events(Time deadline, uint64_t sequence, const Handler& handler) {
  if (runtime_.get_time() >= next_heartbeat_) {
    send_to_all({.type = ControlMessage::Type::kHeartbeat, .id = sequence});
    next_heartbeat_ = runtime_.get_time() + heartbeat_interval_;
  }
  std::unique_lock lock(mutex_);
  RankSet exited_peers = 0;
  for (size_t rank = 0; rank < peers_.size(); ++rank) {
    if (peers_[rank].exit_time != Time::max())
      exited_peers |= make_rank_mask(static_cast<int>(rank));
  }
  ControlTransport::Events events =
      transport_->receive_events(lock, std::min(deadline, next_heartbeat_), exited_peers);
  if (events.connected_peers != 0) {
    if (persistent_message_) transport_->send(events.connected_peers, *persistent_message_);
    next_heartbeat_ = {};
  }
  ReceivedMessages messages;
  for (auto& [previous_hop, message] : events.messages)
    accept_message(previous_hop, std::move(message), messages);
  lock.unlock();
  // Handles close messages last. A failure message gives the cause, so it must be recorded before
  // other threads can see that its sender has closed.
  for (auto& [sender, message] : messages) {
    if (message.type != ControlMessage::Type::kClose) handler(sender, std::move(message));
  }
  lock.lock();
  for (const auto& [sender, message] : messages) {
    if (message.type != ControlMessage::Type::kClose) continue;
    peers_[static_cast<size_t>(sender)].state = PeerState::kClosed;
    peers_[static_cast<size_t>(sender)].exit_time = runtime_.get_time();
    peers_[static_cast<size_t>(sender)].exit_confirmed = true;
  }
  update_peer_states(runtime_.get_time());
  return !messages.empty() || events.woken;
}

void ControlPlane::accept_message(int previous_hop, ControlMessage message,
                                  ReceivedMessages& messages) {
  const int sender = message.serial != 0 ? message.origin : previous_hop;
  if (sender == rank_ || static_cast<size_t>(sender) >= peers_.size()) return;
  Peer& peer = peers_[static_cast<size_t>(sender)];
  if (message.serial != 0) {
    if (message.serial <= peer.serial) return;
    peer.serial = message.serial;
    if (message.receiver != rank_)
      transport_->send(~(make_rank_mask(previous_hop) | make_rank_mask(sender)), message);
    if (message.receiver != rank_ && message.receiver != ControlMessage::kAllRanks) return;
  }
  peer.message_received = true;
  if (message.type <= ControlMessage::Type::kClose)
    peer.sequence = std::max(peer.sequence, message.id);
  if (message.type != ControlMessage::Type::kHeartbeat ||
      std::exchange(peer.report, message.payload) != message.payload)
    messages.emplace_back(sender, std::move(message));
}

void ControlPlane::update_peer_states(Time now) {
  if (now - last_state_update_ > peer_timeout_ / 2) last_resumed_ = now;
  // Shortly after this process resumes from a suspension, a reset may refer to a connection that
  // the peer closed long ago.
  const bool recently_resumed = last_resumed_ > now - 2s;
  // Time during which this process was suspended does not count toward the peer timeout.
  const Duration elapsed =
      std::min(now - std::exchange(last_state_update_, now), 2 * heartbeat_interval_);
  for (size_t rank = 0; rank < peers_.size(); ++rank) {
    Peer& peer = peers_[rank];
    if (peer.state == PeerState::kClosed || peer.exit_time != Time::max()) continue;
    const ControlTransport::PathSummary summary =
        transport_->summarize_paths(static_cast<int>(rank));
    if (peer.message_received) peer.exit_confirmed = false;
    peer.silence_duration = std::exchange(peer.message_received, false)
                                ? Duration::zero()
                                : peer.silence_duration + elapsed;
    const bool missed_heartbeats = peer.silence_duration >= 3 * heartbeat_interval_;
    if (missed_heartbeats) peer.last_heartbeat_miss = now;
    const bool has_exited = (summary.any_refused && summary.all_refused) ||
                            (reported_dead_ & make_rank_mask(static_cast<int>(rank))) != 0;
    if (has_exited) peer.exit_time = now;
    // An unreachable path never returns ECONNREFUSED, so one refused path is enough once the peer
    // has also missed heartbeats.
    if (has_exited || (summary.any_refused && missed_heartbeats)) {
      // Without a disconnect, another rank has reported the exit.
      const bool is_timely =
          summary.disconnect == Disconnect::kReset ||
          (summary.disconnect == Disconnect::kNone && peer.silence_duration < peer_timeout_);
      if (peer.state != PeerState::kDead) peer.exit_confirmed = is_timely && !recently_resumed;
      peer.exit_confirmed |= summary.disconnect == Disconnect::kEof;
      peer.state = PeerState::kDead;
    } else if (peer.silence_duration >= peer_timeout_) {
      peer.state = summary.any_connected ? PeerState::kUnresponsive : PeerState::kUnreachable;
    } else {
      peer.state = PeerState::kAlive;
    }
  }
}

void ControlPlane::wake_up() {
  const std::scoped_lock lock(mutex_);
  transport_->wake_up();
}

void ControlPlane::send(int peer, ControlMessage message) {
  const std::scoped_lock lock(mutex_);
  if (message.type == ControlMessage::Type::kHeartbeat) message.payload = report_;
  if (flooding_) {
    message.origin = static_cast<uint8_t>(rank_);
    message.receiver = static_cast<uint8_t>(peer);
    message.serial = ++serial_;
  }
  transport_->send(
      flooding_ || peer == ControlMessage::kAllRanks ? kAllPeers : make_rank_mask(peer), message);
}

void ControlPlane::set_report(std::string report) {
  std::unique_lock lock(mutex_);
  report_ = std::move(report);
  lock.unlock();
  send_to_all({.type = ControlMessage::Type::kHeartbeat});
}

void ControlPlane::mark_dead(RankSet ranks) {
  const std::scoped_lock lock(mutex_);
  reported_dead_ |= ranks;
}

void ControlPlane::broadcast_persistent(const ControlMessage& message) {
  std::unique_lock lock(mutex_);
  persistent_message_ = message;
  lock.unlock();
  send_to_all(message);
}

PeerStatus ControlPlane::get_peer_status(int peer) const {
  const std::scoped_lock lock(mutex_);
  return static_cast<const PeerStatus&>(peers_[static_cast<size_t>(peer)]);
}

void ControlPlane::close() {
  const std::scoped_lock lock(mutex_);
  close_unlocked();
}

}  // namespace allrail
