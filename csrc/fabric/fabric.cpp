#include "fabric/fabric.h"

#include <utility>

#include "control/socket_transport.h"

namespace allrail {
namespace {

// Ping interval for rails that no call waits on, so that a failure is detected before the rail is
// needed.
constexpr Duration kIdlePingInterval = 1s;
// Delay before a dead peer's links are released. The control path can report the failure before the
// peer's last writes arrive.
constexpr Duration kPeerReleaseDelay = 50ms;

std::unique_ptr<ControlTransport> take_control_transport(PeerConnections& connections,
                                                         Duration peer_timeout) {
  if (connections.control_transport) return std::move(connections.control_transport);
  std::vector<std::vector<ControlSpec>> paths;
  paths.reserve(connections.peers.size());
  for (PeerConnections::Peer& peer : connections.peers) paths.push_back(std::move(peer.control));
  return std::make_unique<SocketTransport>(std::move(paths), std::move(connections.listeners),
                                           peer_timeout);
}

}  // namespace

Fabric::Fabric(FabricOptions options, PeerConnections connections,
               const std::function<PeerBuffers(int peer)>& get_peer_buffers, int relay_only_count)
    : options_(std::move(options)),
      member_count_(static_cast<int>(connections.peers.size()) - relay_only_count),
      channels_(connections.peers.size()),
      control_(get_runtime(), take_control_transport(connections, options_.peer_timeout),
               options_.rank, connections.peers.size(), options_.peer_timeout,
               !connections.neighbours.empty()),
      recoveries_(connections.peers.size()),
      regroup_messages_(connections.peers.size()) {
  if (!connections.neighbours.empty())
    router_ = std::make_unique<Router>(get_rank(), connections.neighbours, channels_, control_);
  for (int peer = 0; std::cmp_less(peer, channels_.size()); ++peer) {
    if (peer == get_rank()) continue;
    const auto index = static_cast<size_t>(peer);
    const PeerBuffers buffers = get_peer_buffers(peer);
    std::vector<RailSpec>& rails = connections.peers[index].rails;
    peers_ |= make_rank_mask(peer);
    if (peer < member_count_) member_peers_ |= make_rank_mask(peer);
    if (!rails.empty() && rails.front().reconnect) failover_peers_ |= make_rank_mask(peer);
    if (rails.empty() || rails.front().reconnect) {
      remote_peers_ |= make_rank_mask(peer);
      if (router_) {
        rails.push_back({.link = router_->get_relay().make_link(peer),
                         .name = "relay",
                         .endpoints = "the relay route",
                         .relayed = true});
      }
    }
    // Equal at both ends, so that ACKs can travel with data, and different for each peer.
    const auto spread_index = static_cast<size_t>(get_rank() + peer - 1);
    channels_[index] = std::make_unique<Channel>(get_runtime(), std::move(rails),
                                                 buffers.ping_flag_offset, spread_index);
    if (router_) router_->get_relay().attach_peer(peer, get_channel(peer), buffers);
    if ((failover_peers_ & make_rank_mask(peer)) == 0) continue;
    recoveries_[index] = std::make_unique<Recovery>(options_, peer, channels_.size() - 1,
                                                    get_channel(peer), control_, buffers);
  }
  if (router_) router_->run_maintenance(get_time());
  if (peers_ != 0)
    progress_thread_ = get_runtime().start_thread("allrail", [this] { run_progress_loop(); });
}

std::unique_lock<std::mutex> Fabric::acquire_progress_lock() {
  std::unique_lock lock(progress_lock_, std::try_to_lock);
  if (lock) return lock;
  ++lock_waiter_count_;
  get_runtime().acquire_lock(lock);
  --lock_waiter_count_;
  return lock;
}

bool Fabric::poll() {
  run_deferred_failover();
  bool progressed = false;
  for_each_rank(router_ ? peers_ : remote_peers_,
                [&](int peer) { progressed |= get_channel(peer).poll(); });
  if (router_ && !halted_) progressed |= router_->poll();
  return progressed;
}

void Fabric::halt() {
  halted_ = true;
  for_each_rank(peers_, [&](int peer) { get_channel(peer).halt(); });
}

RankSet Fabric::get_pending_peers(RankSet candidates) const noexcept {
  RankSet pending_peers = 0;
  for_each_rank(candidates & remote_peers_, [&](int peer) {
    if (get_channel(peer).has_pending_bytes()) pending_peers |= make_rank_mask(peer);
  });
  return pending_peers;
}

size_t Fabric::get_pollfds(std::span<pollfd> events) const noexcept {
  size_t count = 0;
  for_each_rank(failover_peers_, [&](int peer) {
    for (const Rail* rail : get_channel(peer).get_active_rails()) {
      const pollfd event = rail->link->get_pollfd();
      if (event.fd >= 0 && !rail->link_failed && count < events.size()) events[count++] = event;
    }
  });
  return count;
}

void Fabric::run_failover(RankSet awaited, Duration ping_interval) {
  failover_requested_ = false;
  Time next_time = Time::max();
  // A relayed write can be stalled on the rail to any peer.
  if (router_ && (awaited & router_->get_relayed_peers()) != 0) awaited = peers_;
  try {
    for_each_rank(get_exited_peers(get_time()), [&](int peer) {
      if ((remote_peers_ & make_rank_mask(peer)) != 0) return release_peer(peer);
      if (in_collective_ && !halted_) return;
      // Chunks are staged directly in a local peer's memory, so its addresses must stay valid.
      if (const auto& memory = get_channel(peer).get_peer_recv_buffer().memory) memory->detach();
      released_ |= make_rank_mask(peer);
    });
    for_each_rank(halted_ ? 0 : failover_peers_, [&](int peer) {
      next_time = std::min(
          next_time, get_recovery(peer).run_failover(
                         get_time(), (awaited & make_rank_mask(peer)) != 0 ? ping_interval
                                                                           : kIdlePingInterval));
    });
    if (router_ && !halted_) next_time = std::min(next_time, router_->run_maintenance(get_time()));
  } catch (const std::exception& error) {  // Out of threads or memory.
    fail({.message = concat("internal error in failover: ", error.what())});
    halt();
  }
  // The progress thread may be sleeping until the previous deadline, and the caller may return
  // before the new, earlier one.
  if (next_failover_time_.exchange(next_time) - 20ms > next_time && awaited != 0)
    control_.wake_up();
}

RankSet Fabric::get_exited_peers(Time now) const {
  RankSet exited_peers = 0;
  for_each_rank(peers_ & ~released_, [&](int peer) {
    const PeerStatus status = get_peer_status(peer);
    if (status.state == PeerState::kClosed || status.exit_time < now - kPeerReleaseDelay)
      exited_peers |= make_rank_mask(peer);
  });
  return exited_peers;
}

void Fabric::release_peer(int peer) {
  get_channel(peer).poll_until_idle();
  if ((failover_peers_ & make_rank_mask(peer)) != 0) get_recovery(peer).stop();
  get_channel(peer).release_links();
  released_ |= make_rank_mask(peer);
}

std::string Fabric::describe_rails(int peer) const {
  std::string text;
  for (const auto& rail : get_channel(peer).get_rails()) {
    text +=
        concat(text.empty() ? "Rails: " : "; ", rail->endpoints, " is ", rail->get_state_name());
    if (const std::string error = rail->get_error();
        rail->state >= Rail::State::kFencing && !error.empty())
      text += concat(" (", error, ")");
  }
  return text;
}

std::optional<Failure> Fabric::get_peer_failure(int peer) const {
  const PeerStatus status = get_peer_status(peer);
  const auto format_timeout = [&] {
    return concat(to_seconds(options_.peer_timeout), " s (ALLRAIL_PEER_TIMEOUT)");
  };
  std::string reason;
  switch (status.state) {
    case PeerState::kAlive:
      // Rails cannot reconnect while the peer misses heartbeats, so that time does not count.
      if (std::max(get_channel(peer).get_outage_start(), status.last_heartbeat_miss) >
          get_time() - options_.peer_timeout) {
        return std::nullopt;
      }
      reason = concat("is running, but no rail to it has worked for ", format_timeout(),
                      ". Check the links");
      break;
    case PeerState::kClosed:
      reason = concat("closed its group or exited after collective ", status.sequence,
                      ". Every rank must make the same calls; see its log for why it stopped");
      break;
    case PeerState::kDead:
      reason =
          "died: its connections closed without a close message. See its log, then restart the "
          "group";
      break;
    case PeerState::kUnresponsive:
      reason = concat("is unresponsive: its host is reachable, but it has sent no heartbeat for ",
                      format_timeout(), ". Check whether the process is stopped or swapping");
      break;
    case PeerState::kUnreachable:
      reason = concat("is unreachable: its host has not responded on any path for ",
                      format_timeout(), ". Check that host and its links");
      break;
  }
  return Failure{.kind = ErrorKind::kPeer,
                 .message = concat("rank ", peer, " ", reason, ". ", describe_rails(peer)),
                 .peer = peer,
                 .rail = get_channel(peer).get_rails().front()->name};
}

bool Fabric::record_failure(Failure failure) {
  const std::scoped_lock lock(mutex_);
  if (has_failed()) return false;
  failure_ = std::move(failure);
  failed_.store(true, std::memory_order_release);
  return true;
}

void Fabric::fail(Failure failure) {
  if (!record_failure(std::move(failure))) return;
  control_.broadcast_persistent({ControlMessage::Type::kFailure,
                                 static_cast<uint8_t>(failure_.kind),
                                 static_cast<uint8_t>(failure_.peer + 1), failure_.sequence,
                                 failure_.operation + '\0' + failure_.message});
}

void Fabric::fail(Failure failure, const char* operation, uint64_t sequence) {
  failure.operation = operation;
  failure.sequence = sequence;
  failure.message =
      concat(operation, " (sequence ", sequence, ") on rank ", get_rank(), ": ", failure.message);
  fail(std::move(failure));
}

void Fabric::send_regroup_message(bool is_odd_round, std::string text) {
  if (text.size() > ControlMessage::kMaxPayload)
    throw_argument_error("the regroup message has ", text.size(), " bytes; the limit is ",
                         ControlMessage::kMaxPayload);
  control_.send_to_all(
      {.type = ControlMessage::Type::kRegroup, .stage = is_odd_round, .payload = std::move(text)});
}

std::array<std::string, 2> Fabric::get_regroup_messages(int peer) const {
  const std::scoped_lock lock(mutex_);
  return regroup_messages_[static_cast<size_t>(peer)];
}

void Fabric::handle_control_message(int sender, ControlMessage message) {
  if (message.type == ControlMessage::Type::kReportRequest ||
      message.type == ControlMessage::Type::kReportResponse) {
    if (CallInspector* inspector = inspector_)
      inspector->handle_message(sender, std::move(message));
    return;
  }
  if (message.type == ControlMessage::Type::kRegroup) {
    const std::scoped_lock lock(mutex_);
    regroup_messages_[static_cast<size_t>(sender)][message.stage % 2] = std::move(message.payload);
    return;
  }
  if (message.type == ControlMessage::Type::kSubgroup)
    return subgroup_messages_->push({sender, std::move(message.payload)});
  if (router_) router_->handle_message(sender, message);
  if (message.type != ControlMessage::Type::kFailure) {
    if ((failover_peers_ & make_rank_mask(sender)) != 0 && !has_failed())
      get_recovery(sender).enqueue_message(std::move(message));
    return;
  }
  const int faulty_rank = message.stage - 1;
  const int peer =
      faulty_rank >= 0 && faulty_rank < size() && faulty_rank != get_rank() ? faulty_rank : sender;
  const size_t separator_index = message.payload.find('\0');
  // `fail` rebroadcasts the failure, so a rank that first sees this rank close still gets the
  // cause.
  fail({.kind = ErrorKind{message.rail} == ErrorKind::kMismatch ? ErrorKind::kMismatch
                                                                : ErrorKind::kPeer,
        .message =
            concat("rank ", sender, " reports: ", message.payload.substr(separator_index + 1)),
        .peer = peer,
        .rail = get_channel(peer).get_rails().front()->name,
        .operation = message.payload.substr(0, separator_index),
        .sequence = message.id});
}

Failure Fabric::get_failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Fabric::drain_channels() {
  const Time start_time = get_time();
  while (!has_failed()) {
    RankSet unacked_peers = 0;
    for_each_rank(failover_peers_, [&](int peer) {
      if (get_peer_status(peer).state == PeerState::kAlive && !get_channel(peer).is_fully_acked())
        unacked_peers |= make_rank_mask(peer);
    });
    const Duration elapsed = get_time() - start_time;
    const bool needed_as_relay = router_ && !router_->can_close(get_time());
    if ((unacked_peers == 0 && !needed_as_relay) || elapsed >= options_.peer_timeout) return;
    run_failover(unacked_peers, {});
    for_each_rank(unacked_peers, [&](int peer) { get_recovery(peer).send_poll_request(); });
    get_runtime().wait_for_events({}, std::clamp<Duration>(elapsed / 8, 50us, 5ms));
  }
}

void Fabric::close() {
  const auto lock = acquire_progress_lock();
  if (std::exchange(closed_, true)) return;
  drain_channels();
  stopping_ = true;
  control_.wake_up();
  progress_thread_.reset();
  control_.send_to_all({.type = ControlMessage::Type::kClose, .id = sequence_.get()});
  record_failure({.message = "the group is closed"});
  control_.close();
  for_each_rank(failover_peers_, [&](int peer) { get_recovery(peer).request_stop(); });
  halt();
  for_each_rank(peers_, [&](int peer) { release_peer(peer); });
  options_.log_queue->stop();
  subgroup_messages_->stop();
}

void Fabric::close_after_fork() {
  if (closed_) return;
  control_.close_unlocked();
  for_each_rank(failover_peers_, [&](int peer) {
    for (const auto& rail : get_channel(peer).get_rails()) {
      if (rail->link) Fd(rail->link->get_pollfd().fd).reset();
    }
  });
}

void Fabric::run_progress_loop() {
  const ControlPlane::Handler handler = [this](int sender, ControlMessage message) {
    handle_control_message(sender, std::move(message));
  };
  Time retry_time;
  while (!stopping_) {
    const bool woken = control_.process_events(
        remote_peers_ != 0 ? std::max(next_failover_time_.load(), retry_time) : Time::max(),
        sequence_.get(), handler);
    const bool due = remote_peers_ != 0 && (woken || get_time() >= next_failover_time_.load());
    if (!due && get_exited_peers(get_time()) == 0) continue;
    if (const std::unique_lock lock(progress_lock_, std::try_to_lock); lock) {
      run_failover(0, {});
    } else {
      failover_requested_ = true;
      next_failover_time_ = Time{};
      retry_time = get_time() + 1ms;
    }
  }
}

}  // namespace allrail
