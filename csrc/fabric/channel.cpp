#include "fabric/channel.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace allrail {
namespace {

// After a longer gap between polls, completion times are too inaccurate for rate estimation.
constexpr Duration kMaxPollGap = 3ms;

}  // namespace

Channel::Channel(Runtime& runtime, std::vector<RailSpec> rails, size_t ping_flag_offset,
                 size_t spread_index)
    : runtime_(runtime), ping_flag_offset_(ping_flag_offset), spread_index_(spread_index) {
  const auto standby_count =
      static_cast<size_t>(std::ranges::count(rails, true, &RailSpec::standby));
  const size_t relayed_count = !rails.empty() && rails.back().relayed ? 1 : 0;
  const size_t regular_count = rails.size() - standby_count - relayed_count;
  if (regular_count + relayed_count == 0 || regular_count > kMaxRails ||
      standby_count > kMaxStandby) {
    throw_argument_error("a peer has ", regular_count, " rails and ", standby_count,
                         " standby paths; expected 1 to ", kMaxRails, " rails and at most ",
                         kMaxStandby, " standby paths");
  }
  for (RailSpec& spec : rails) {
    if (!spec.link && !spec.reconnect)
      throw_argument_error("rail ", spec.name, " has neither a link nor a reconnect function");
    // Any write may be resent on any rail, and an absent link's capabilities are unknown.
    supports_zero_copy_ &= spec.link && spec.link->enable_zero_copy(posted_receives_);
    rails_.push_back(std::make_unique<Rail>(std::move(spec)));
  }
  if (rails_.size() == 1 && rails_[0]->link)
    peer_recv_buffer_ = rails_[0]->link->get_peer_recv_buffer();
  update_active_rails();
}

void Channel::post(WriteRequest request) noexcept {
  if (halted_) return;
  if (!request.is_relay_hop) ++unacked_count_;
  if (request.zero_copy) {
    ALLRAIL_ASSERT(!request.is_relay_hop);
    ++zero_copy_count_;
  }
  // A rank that never waits would otherwise never poll for completions.
  if (unacked_count_ >= Link::kMaxInFlight * 3 / 4) poll();
  if (PendingQueue& queue = get_pending_queue(request); !queue.empty() || !try_dispatch(request))
    queue.push(request);
}

bool Channel::try_dispatch(WriteRequest request) noexcept {
  if (primary_rail_ == nullptr || (request.is_relay_hop && primary_rail_->relayed)) return false;
  Write& write = request.write;
  request.striped &= active_rails_.size() > 1;
  Rail* rail = request.striped ? choose_rail(write.size) : primary_rail_;
  // The last in-flight entry is reserved for a ping.
  if (rail->in_flight.size() >= Link::kMaxInFlight - 1) return false;
  if (request.striped) {
    write.signaled = true;
    last_poll_ = runtime_.get_time();
    rail->rate_estimator.record_post(write.size, last_poll_);
    ++striped_in_flight_;
  }
  rail->link->post(write);
  rail->in_flight.push(request);
  rail->bytes_sent.add(write.size);
  return true;
}

Rail* Channel::choose_rail(size_t size) noexcept {
  Rail* next = active_rails_[round_robin_index_ % active_rails_.size()];
  Rail* best = *std::ranges::min_element(active_rails_, {}, [size](const Rail* rail) {
    return rail->rate_estimator.estimate_finish_seconds(size);
  });
  // A late ACK overstates a backlog, so equal rails alternate until they differ by several writes.
  if (round_robin_ || (next->rate_estimator.has_equal_rate(best->rate_estimator) &&
                       next->rate_estimator.estimate_finish_seconds(size) <=
                           best->rate_estimator.estimate_finish_seconds(size * 7 / 2)))
    best = next;
  round_robin_index_ =
      static_cast<size_t>(std::ranges::find(active_rails_, best) - active_rails_.begin()) + 1;
  for (Rail* rail : active_rails_) {
    if (rail != best && !rail->is_degraded()) rail->rate_estimator.record_skip();
  }
  return best;
}

bool Channel::poll(bool include_standby) noexcept {
  if (halted_) return false;
  const Time now = striped_in_flight_ != 0 ? runtime_.get_time() : last_poll_;
  const bool timing_valid = now - std::exchange(last_poll_, now) < kMaxPollGap;
  bool progressed = false;
  for (const auto& rail : rails_) {
    if (!rail->link || rail->link_failed) continue;
    const bool idle = rail->state.load(std::memory_order_relaxed) == Rail::State::kStandby &&
                      rail->in_flight.size() == rail->ping_count &&
                      !rail->link->has_pending_bytes();
    if (include_standby || !idle) progressed |= poll(*rail, now, timing_valid);
  }
  for (PendingQueue* queue : {&pending_hops_, &pending_}) {
    for (; !queue->empty() && try_dispatch(queue->front()); queue->pop()) progressed = true;
  }
  return progressed;
}

void Channel::poll_until_idle() noexcept {
  for (int round = 0; round < kMaxPollRounds && poll(true); ++round) {
  }
}

bool Channel::poll(Rail& rail, Time now, bool timing_valid) noexcept {
  const Time poll_time = rail.burst.is_pending() ? runtime_.get_time() : now;
  const LinkStatus status = rail.link->poll();
  ALLRAIL_ASSERT(status.completed <= rail.in_flight.size());
  size_t striped_bytes = 0;
  for (uint32_t i = 0; i < status.completed; ++i) {
    const WriteRequest request = pop_in_flight(rail);
    retire_request(request);
    rail.bytes_acknowledged += request.write.size;
    if (request.striped) striped_bytes += request.write.size;
  }
  rail.rate_estimator.record_in_band_bytes(status.in_band_bytes);
  if (striped_bytes != 0) rail.rate_estimator.record_completion(striped_bytes, now, timing_valid);
  rail.completed_count += status.completed;
  if (rail.burst.is_pending()) [[unlikely]] {
    // A poll with progress may have left more completions in the link.
    if (!status.progressed) rail.burst.last_pending_time = poll_time;
    if (rail.completed_count >= rail.burst.end_count)
      rail.burst = {0, rail.burst.last_pending_time, runtime_.get_time()};
  }
  rail.link_failed = status.failed;
  return status.progressed;
}

WriteRequest Channel::pop_in_flight(Rail& rail) noexcept {
  const WriteRequest request = rail.in_flight.front();
  rail.in_flight.pop();
  if (request.is_ping) --rail.ping_count;
  if (request.striped) --striped_in_flight_;
  return request;
}

void Channel::retire_request(const WriteRequest& request) noexcept {
  if (request.is_ping || request.is_relay_hop) return;
  ALLRAIL_ASSERT(unacked_count_ != 0);
  --unacked_count_;
  if (request.zero_copy) --zero_copy_count_;
}

bool Channel::has_sent_all() const noexcept {
  return !has_queued_writes() && std::ranges::none_of(rails_, [](const auto& rail) {
    return rail->link && rail->link->has_pending_bytes();
  });
}

void Channel::move_sources(const std::byte* tail, const std::byte* copy) noexcept {
  for (const auto& rail : rails_) {
    for (size_t index = rail->in_flight.size(); index != 0 && has_zero_copy_writes(); --index) {
      WriteRequest& request = rail->in_flight[index - 1];
      if (!request.zero_copy || request.write.tail != tail) continue;
      request.write.tail = copy;
      request.zero_copy = false;
      --zero_copy_count_;
    }
  }
}

void Channel::post_ping(Rail& rail, Write write) noexcept {
  if (rail.in_flight.full()) return;
  write.flag_offset = ping_flag_offset_;
  write.signaled = true;
  rail.link->post(write);
  rail.in_flight.push({.write = write, .is_ping = true});
  ++rail.ping_count;
}

void Channel::set_degraded_rate(Rail& degraded_rail, double bytes_per_second) {
  degraded_rail.degraded_rate = bytes_per_second;
  degraded_rail.publish_rate();
  // Estimates include latency, so the new one is scaled like those of the healthy rails.
  double scale = 1;
  for (const Rail* rail : active_rails_) {
    if (rail != &degraded_rail && !rail->is_degraded())
      scale = rail->rate_estimator.get_bytes_per_second() / rail->probed_rate;
  }
  degraded_rail.rate_estimator.set_bytes_per_second(degraded_rail.get_current_rate() * scale);
  primary_rail_ = choose_primary_rail();
}

void Channel::close_rail(Rail& rail) {
  if (rail.link) {
    rail.link->fence();
    rail.fenced_link = std::move(rail.link);
  }
  rail.link_failed = false;
  rail.burst = {};
  rail.degraded_rate = 0;
  rail.degraded = false;
  rail.state = Rail::State::kFencing;
  update_active_rails();
}

void Channel::resend_undelivered(Rail& rail, std::string_view delivered) {
  ALLRAIL_ASSERT(rail.state == Rail::State::kFencing && !rail.link);
  ALLRAIL_ASSERT(delivered.size() == rail.in_flight.size());
  for (size_t i = 0; !rail.in_flight.empty(); ++i) {
    WriteRequest request = pop_in_flight(rail);
    if (request.is_ping || delivered[i] != 0) {
      retire_request(request);
    } else {
      request.write.signaled = true;
      get_pending_queue(request).push(request);
    }
  }
  rail.state = Rail::State::kDown;
  poll();
}

void Channel::open_rail(Rail& rail, std::unique_ptr<Link> link) {
  ALLRAIL_ASSERT(rail.state == Rail::State::kDown && rail.in_flight.empty());
  const bool link_supports_zero_copy = link->enable_zero_copy(posted_receives_);
  ALLRAIL_ASSERT(link_supports_zero_copy || !supports_zero_copy_);
  rail.link = std::move(link);
  rail.rate_estimator = RateEstimator(rail.probed_rate);
  if (!rail.relayed) rail.publish_rate();
  update_active_rails();
}

void Channel::release_links() {
  halt();
  peer_recv_buffer_ = {};
  for (; !pending_.empty(); pending_.pop()) retire_request(pending_.front());
  for (const auto& rail : rails_) {
    close_rail(*rail);
    while (!rail->in_flight.empty()) retire_request(pop_in_flight(*rail));
    rail->state = Rail::State::kDown;
    rail->fenced_link.reset();
    rail->reconnect = nullptr;
  }
  outage_start_ = Time::max();
}

void Channel::set_routed(bool routed) {
  routed_ = routed;
  if (!halted_) update_active_rails();
}

void Channel::update_active_rails() {
  has_direct_rail_ = std::ranges::any_of(
      rails_, [](const auto& rail) { return rail->link && !rail->standby && !rail->relayed; });
  const bool relaying = !has_direct_rail_ && routed_;
  active_rails_.clear();
  for (const auto& rail : rails_) {
    if (!rail->link) continue;
    const bool is_unused =
        rail->relayed ? has_direct_rail_ : rail->standby && (has_direct_rail_ || relaying);
    rail->state = is_unused ? Rail::State::kStandby : Rail::State::kUp;
    if (rail->relayed && !routed_) rail->state = Rail::State::kDown;
    if (rail->state == Rail::State::kUp) active_rails_.push_back(rail.get());
  }
  primary_rail_ = choose_primary_rail();
  outage_start_ =
      active_rails_.empty() ? std::min(get_outage_start(), runtime_.get_time()) : Time::max();
}

// Start-up lists the rails in order of preference, and probed rates are noisy. So the candidates
// are the first rail that is not much slower than the best, and the later ones that are about as
// fast.
Rail* Channel::choose_primary_rail() const {
  constexpr double kMinCandidateRateRatio = 0.7;
  double min_rate = 0;
  for (const Rail* rail : active_rails_)
    min_rate = std::max(min_rate, rail->get_current_rate() / Rail::kDegradedSlowdown);
  std::array<Rail*, kMaxRails> candidates{};
  size_t count = 0;
  for (Rail* rail : active_rails_) {
    if (rail->get_current_rate() < min_rate) continue;
    if (count == 0)
      min_rate = std::max(min_rate, rail->get_current_rate() * kMinCandidateRateRatio);
    candidates[count++] = rail;
  }
  return count != 0 ? candidates[spread_index_ % count] : nullptr;
}

}  // namespace allrail
