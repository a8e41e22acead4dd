#include "fabric/failover/recovery.h"

#include "base/bytes.h"
#include "base/error.h"

namespace allrail {
namespace {

constexpr Duration kFenceRetryInterval = 50ms;
// A rail that fails within kFlapWindow of being restored is flapping. After kToleratedFlaps such
// failures its reconnect is delayed by a hold-down time that doubles with each further one, up
// to 2 s, so that a rail is never out of use for long after its last repair.
constexpr Duration kFlapWindow = 1s;
constexpr int kToleratedFlaps = 3;
constexpr int kMaxFlaps = kToleratedFlaps + 3;

// Wire format.
struct FlagWrite {
  uint64_t flag_offset;
  uint64_t value;
};

}  // namespace

Recovery::Recovery(const FabricOptions& options, int peer, size_t peer_count, Channel& channel,
                   ControlPlane& control, const PeerBuffers& buffers)
    : peer_(peer),
      oversubscribed_(options.oversubscribed),
      channel_(channel),
      control_(control),
      log_queue_(*options.log_queue),
      recv_buffer_(buffers.recv_buffer),
      rate_monitor_(*options.runtime, channel, peer, peer_count, log_queue_,
                    [this] { return send_poll_request(); }) {
  Runtime& runtime = *options.runtime;
  const size_t rail_count =
      channel.get_rails().size() - (channel.get_rails().back()->relayed ? 1 : 0);
  for (size_t index = 0; index < rail_count; ++index) {
    const ProbeTask probe_task{.recv_buffer = buffers.recv_buffer,
                               .send_buffer = buffers.send_buffer,
                               .buffer_offset = buffers.probe_offset,
                               .buffer_size = buffers.probe_size,
                               .partition_index = index,
                               .partition_count = rail_count,
                               .measure_delay = Duration::zero()};
    health_.push_back({std::make_unique<Reconnector>(runtime, control, peer, options.rank < peer,
                                                     index, get_rail(index), probe_task),
                       runtime.get_time()});
    rate_monitor_.add_rail(get_rail(index), probe_task);
    if (!get_rail(index).link) health_.back().reconnector->start({});
  }
}

void Recovery::enqueue_message(ControlMessage message) {
  const std::scoped_lock lock(mutex_);
  if (message.rail >= health_.size()) return;
  if (message.type == ControlMessage::Type::kReconnect) {
    health_[message.rail].reconnector->handle_message(message);
  } else {
    messages_.push_back(std::move(message));
  }
}

Time Recovery::run_failover(Time now, Duration ping_interval) {
  if (stopped_) return Time::max();
  std::unique_lock lock(mutex_);
  const std::vector<ControlMessage> messages = std::exchange(messages_, {});
  lock.unlock();
  // kPollResponse guarantees that the links were polled after the request arrived.
  channel_.poll_until_idle();
  for (size_t index = 0; index < health_.size(); ++index) {
    if (auto restored = health_[index].reconnector->take_restored_link())
      restore_rail(index, std::move(*restored), now);
  }
  for (const ControlMessage& message : messages) handle_message(message, now);

  Time next_time = rate_monitor_.check_rates(last_poll_response_);
  double best_rate = 0;
  for (size_t index = 0; index < health_.size(); ++index) {
    if (get_rail(index).link)
      next_time = std::min(next_time, check_open_rail(index, now, ping_interval));
    if (get_rail(index).state == Rail::State::kUp)
      best_rate = std::max(best_rate, get_rail(index).probed_rate);
    if (get_rail(index).state != Rail::State::kFencing) continue;
    if (now >= health_[index].next_fence_time) send_fence_request(index, now);
    next_time = std::min(next_time, health_[index].next_fence_time);
  }
  for (const RailHealth& health : health_) health.reconnector->set_best_active_rate(best_rate);
  return best_rate != 0 && channel_.has_pending_bytes() ? std::min(next_time, now + 1ms)
                                                        : next_time;
}

void Recovery::handle_message(const ControlMessage& message, Time now) {
  switch (message.type) {
    case ControlMessage::Type::kPollRequest:
      return control_.send(peer_, {.type = ControlMessage::Type::kPollResponse, .id = message.id});
    case ControlMessage::Type::kPollResponse:
      last_poll_response_ = std::max(last_poll_response_, message.id);
      return;
    case ControlMessage::Type::kFenceRequest: return handle_fence_request(message);
    case ControlMessage::Type::kFenceResponse: return handle_fence_response(message, now);
    default: return;
  }
}

Time Recovery::check_open_rail(size_t index, Time now, Duration ping_interval) {
  Rail& rail = get_rail(index);
  RailHealth& health = health_[index];
  if (rail.link_failed) {
    fence_rail(index, rail.link->get_error());
    return now;
  }
  if (rail.completed_count >= health.watched_count) {
    if (now < health.last_ping_time + ping_interval) return health.last_ping_time + ping_interval;
    start_watchdog(index, now);
  }
  switch (health.watchdog.check_progress(
      now, {rail.get_progress_bytes(), count_sibling_completions(rail)}, last_poll_response_,
      last_poll_request_ + 1)) {
    case RailWatchdog::Action::kWait: break;
    case RailWatchdog::Action::kPingAndRequestPoll: ping_with_siblings(rail); [[fallthrough]];
    case RailWatchdog::Action::kRepeatPollRequest: send_poll_request(); break;
    case RailWatchdog::Action::kFenceRail:
      fence_rail(index, concat("ping not acknowledged within ", (now - health.last_ping_time) / 1ms,
                               " ms, though the peer is running"));
  }
  return health.watchdog.get_deadline();
}

// A standby path is no sibling of a rail, since a pause of the RDMA network does not affect it.
uint64_t Recovery::count_sibling_completions(const Rail& rail) const {
  uint64_t count = 0;
  for (const auto& other : channel_.get_rails()) {
    if (other.get() != &rail && other->standby == rail.standby && !other->relayed)
      count += other->completed_count;
  }
  return count;
}

void Recovery::ping_with_siblings(Rail& rail) {
  channel_.post_ping(rail);
  for (Rail* other : channel_.get_active_rails()) {
    // A sibling with a pending ping will respond to that.
    if (other->standby == rail.standby && !other->relayed && other->ping_count == 0)
      channel_.post_ping(*other);
  }
}

uint64_t Recovery::send_poll_request() {
  control_.send(peer_, {.type = ControlMessage::Type::kPollRequest, .id = ++last_poll_request_});
  return last_poll_request_;
}

void Recovery::start_watchdog(size_t index, Time now) {
  Rail& rail = get_rail(index);
  // A healthy rail may report no progress until its next signaled write completes, so find the
  // largest byte count between signaled writes.
  size_t max_unsignaled_bytes = 0;
  for (size_t i = 0, unsignaled_bytes = 0; i < rail.in_flight.size(); ++i) {
    max_unsignaled_bytes =
        std::max(max_unsignaled_bytes, unsignaled_bytes += rail.in_flight[i].write.size);
    if (rail.in_flight[i].write.signaled) unsignaled_bytes = 0;
  }
  // Allowance for switch queues and the peer's own traffic.
  constexpr double kQueueingBytes = 256 << 10;
  const double transfer_seconds =
      (static_cast<double>(max_unsignaled_bytes) + kQueueingBytes) / rail.probed_rate;
  Duration period = 3ms + to_duration(transfer_seconds);
  // A rail must sustain 1/20 of its probed rate. The last open rail has a longer period, and only
  // has to make minimal progress.
  auto min_bytes = static_cast<uint64_t>(rail.probed_rate * to_seconds(period) / 20);
  const auto open_count = std::ranges::count_if(channel_.get_rails(), [](const auto& rail_entry) {
    return rail_entry->state < Rail::State::kFencing;
  });
  if (open_count == 1 || channel_.is_round_robin()) {
    period = std::max<Duration>(period * 4, 200ms);
    min_bytes = 2048;  // More than pings alone transfer.
  } else if (oversubscribed_) {
    period *= 3;
  }
  health_[index].last_ping_time = now;
  health_[index].watchdog.start(now, period, min_bytes, rail.get_progress_bytes());
  channel_.post_ping(rail);
  health_[index].watched_count = rail.get_posted_count();
}

void Recovery::fence_rail(size_t index, std::string error) {
  get_rail(index).set_error(std::move(error));
  channel_.close_rail(get_rail(index));
  health_[index].next_fence_time = {};
}

void Recovery::send_fence_request(size_t index, Time now) {
  Rail& rail = get_rail(index);
  ControlMessage request{.type = ControlMessage::Type::kFenceRequest,
                         .rail = static_cast<uint8_t>(index),
                         .id = rail.generation};
  for (size_t i = 0; i < rail.in_flight.size(); ++i) {
    request.payload +=
        to_bytes(FlagWrite{rail.in_flight[i].write.flag_offset, rail.in_flight[i].write.value});
  }
  control_.send(peer_, request);
  health_[index].next_fence_time = now + kFenceRetryInterval;
}

void Recovery::handle_fence_request(const ControlMessage& request) {
  if (health_[request.rail].reconnector->owns_generation(request.id))
    return;  // The peer will retry.
  if (const Rail& rail = get_rail(request.rail); rail.link && rail.generation == request.id) {
    fence_rail(request.rail, concat("closed by rank ", peer_));
  }
  ControlMessage response{
      .type = ControlMessage::Type::kFenceResponse, .rail = request.rail, .id = request.id};
  for (size_t offset = 0; offset < request.payload.size(); offset += sizeof(FlagWrite)) {
    const auto [flag_offset, value] =
        from_bytes<FlagWrite>(std::string_view(request.payload).substr(offset));
    if (flag_offset % sizeof value != 0 || flag_offset >= recv_buffer_.size) return;
    response.payload += static_cast<char>(load_flag(recv_buffer_.data() + flag_offset) >= value);
  }
  control_.send(peer_, response);
}

void Recovery::handle_fence_response(const ControlMessage& response, Time now) {
  Rail& rail = get_rail(response.rail);
  if (rail.state != Rail::State::kFencing || rail.generation != response.id ||
      rail.in_flight.size() != response.payload.size())
    return;
  channel_.resend_undelivered(rail, response.payload);
  rail.failover_count.add(1);

  RailHealth& health = health_[response.rail];
  health.flap_count =
      now - health.up_since < kFlapWindow ? std::min(health.flap_count + 1, kMaxFlaps) : 0;
  const Duration hold_down = health.flap_count > kToleratedFlaps
                                 ? 250ms * (1 << (health.flap_count - kToleratedFlaps))
                                 : 0ms;
  health.reconnector->set_best_active_rate(
      channel_.get_active_rails().empty() ? 0 : channel_.get_active_rails()[0]->probed_rate);
  health.reconnector->start(hold_down);
  // Logged only here, because the peer's response proves that the rail failed and not the peer.
  log_queue_.push(concat("lost the ", rail.standby ? "standby path " : "rail ", rail.endpoints,
                         ": ", rail.get_error(), ". ", describe_route(),
                         hold_down != 0ms ? concat(". It is flapping; reconnect is delayed by ",
                                                   to_seconds(hold_down), " s")
                                          : ""),
                  {"rail_down", peer_, rail.name});
}

void Recovery::restore_rail(size_t index, Reconnector::RestoredLink restored, Time now) {
  Rail& rail = get_rail(index);
  rail.generation = restored.generation;
  if (!std::exchange(rail.is_probed, true)) rail.probed_rate = restored.bytes_per_second;
  // A probe concurrent with a running job underestimates the rate, which would lengthen the
  // watchdog's period.
  rail.probed_rate = std::max(restored.bytes_per_second, rail.probed_rate * 0.9);
  rail.probed_rate = std::min(rail.probed_rate, restored.bytes_per_second * 8);
  channel_.open_rail(rail, std::move(restored.link));
  health_[index].watched_count = 0;
  health_[index].up_since = health_[index].last_ping_time = now;
  log_queue_.push(concat("the ", rail.standby ? "standby path " : "rail ", rail.endpoints,
                         " is restored. ", describe_route()),
                  {"rail_restored", peer_, rail.name});
}

std::string Recovery::describe_route() const {
  const auto active_rails = channel_.get_active_rails();
  if (active_rails.empty()) return concat("No rail to rank ", peer_, " is up; calls wait for one");
  if (active_rails[0]->relayed)
    return concat("Traffic to rank ", peer_, " goes through other ranks");
  std::string names;
  for (const Rail* rail_entry : active_rails)
    names += (names.empty() ? "" : ", ") + rail_entry->name;
  return concat("Traffic to rank ", peer_, " goes over ",
                active_rails[0]->standby ? "the TCP standby on " : "", names);
}

void Recovery::request_stop() {
  for (const RailHealth& health : health_) health.reconnector->request_stop();
}

void Recovery::stop() {
  stopped_ = true;
  request_stop();
  std::unique_lock lock(mutex_);
  std::vector<RailHealth> stopped_health = std::exchange(health_, {});
  lock.unlock();
  stopped_health.clear();
  recv_buffer_ = {};
}

}  // namespace allrail
