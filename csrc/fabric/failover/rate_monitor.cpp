#include "fabric/failover/rate_monitor.h"

#include "base/error.h"

namespace allrail {
namespace {

// A burst lasts this long on the best rail, within the limits on its size.
constexpr double kBurstSeconds = 1e-3;
constexpr double kMinBurstBytes = 256 << 10;
constexpr double kMaxBurstBytes = 1 << 20;
constexpr size_t kMaxBurstPings = Link::kMaxInFlight / 4;
// Within the limits on the interval, bursts take this share of a rail's time.
constexpr double kBurstTimeShare = 0.005;
constexpr Duration kMinRoundInterval = 400ms;
constexpr Duration kMaxRoundInterval = 1s;
constexpr Duration kRepeatInterval = 40ms;
// A burst on a fast rail is shorter than a sleep, so a round is first polled without sleeping.
constexpr Duration kBusyPollDuration = 250us;

// A round in which a rail is slow adds 2 to its score, an inconclusive one subtracts 1, and one in
// which it is fast resets the score.
constexpr int kDegradedScore = 12;
constexpr double kMaxHealthySlowdown = 2.5;

bool needs_receiver_poll(const Rail& rail) { return rail.link->get_pollfd().fd >= 0; }

std::string format_rate(double bytes_per_second) {
  return concat(static_cast<int64_t>(bytes_per_second * 8 / 1e6), " Mb/s");
}

}  // namespace

RateMonitor::RateMonitor(Runtime& runtime, Channel& channel, int peer, size_t peer_count,
                         LogQueue& log_queue, std::function<uint64_t()> send_poll_request)
    : runtime_(runtime),
      channel_(channel),
      peer_(peer),
      peer_count_(peer_count),
      log_queue_(log_queue),
      send_poll_request_(std::move(send_poll_request)),
      interval_(kMinRoundInterval),
      next_round_time_(runtime.get_time() + interval_) {}

void RateMonitor::add_rail(Rail& rail, const ProbeTask& probe_task) {
  const size_t offset = probe_task.get_partition_offset();
  rails_.push_back({&rail,
                    {.source = probe_task.send_buffer.data() + offset,
                     .size = probe_task.get_partition_size(),
                     .target_offset = offset}});
}

Time RateMonitor::check_rates(uint64_t last_poll_response) {
  if (rails_.size() < 2) return Time::max();
  const Time now = runtime_.get_time();
  if (in_round_ && advance_round(last_poll_response)) finish_round(now);
  if (!in_round_ && now >= next_round_time_) start_round(now);
  if (!in_round_) return next_round_time_;
  const Duration elapsed = now - round_start_;
  return elapsed < kBusyPollDuration ? now : now + elapsed / 8;
}

void RateMonitor::start_round(Time now) {
  next_round_time_ = now + interval_;
  const auto active_rails = channel_.get_active_rails();
  if (active_rails.size() < 2 || channel_.is_round_robin()) return;
  uint64_t bytes_sent = 0;
  double best_rate = 0;
  for (const Rail* rail : active_rails) {
    if (rail->in_flight.size() + kMaxBurstPings >= Link::kMaxInFlight) return;
    bytes_sent += rail->bytes_sent.get();
    best_rate = std::max(best_rate, rail->probed_rate);
  }
  if (std::exchange(bytes_sent_, bytes_sent) == bytes_sent) return;

  const double burst_bytes = std::clamp(best_rate * kBurstSeconds, kMinBurstBytes, kMaxBurstBytes);
  const size_t ping_size = rails_.front().ping.size;
  const size_t ping_count = std::min(static_cast<size_t>(burst_bytes) / ping_size, kMaxBurstPings);
  interval_ = std::clamp(
      to_duration(burst_bytes / best_rate * static_cast<double>(peer_count_) / kBurstTimeShare),
      kMinRoundInterval, kMaxRoundInterval);
  in_round_ = true;
  round_start_ = now;
  poll_request_id_ = 0;
  for (MonitoredRail& monitored : rails_) {
    Rail& rail = *monitored.rail;
    if (monitored.generation != rail.generation)
      monitored = {&rail, monitored.ping, rail.generation};
    monitored.round_bytes = 0;
    if (rail.state != Rail::State::kUp) continue;
    monitored.round_bytes =
        static_cast<double>(ping_count * ping_size + rail.rate_estimator.get_backlog_bytes());
    rail.burst = {.end_count = rail.get_posted_count() + ping_count};
  }
  // A TCP link sends within `post`, so the rails take turns.
  for (size_t i = 0; i < ping_count; ++i) {
    for (const MonitoredRail& monitored : rails_) {
      if (monitored.round_bytes != 0) channel_.post_ping(*monitored.rail, monitored.ping);
    }
  }
}

bool RateMonitor::advance_round(uint64_t last_poll_response) {
  const bool has_peer_polled = poll_request_id_ != 0 && last_poll_response >= poll_request_id_;
  bool is_complete = true;
  bool should_request_poll = false;
  for (MonitoredRail& monitored : rails_) {
    const Rail& rail = *monitored.rail;
    if (!rail.link || rail.generation != monitored.generation) monitored.round_bytes = 0;
    if (monitored.round_bytes == 0 || !rail.burst.is_pending()) continue;
    is_complete = false;
    should_request_poll |= needs_receiver_poll(rail);
    if (has_peer_polled) monitored.confirmed_pending_time = poll_request_time_;
  }
  if (has_peer_polled) {
    poll_request_id_ = 0;  // The next call sends another, so that requests back off with the calls.
  } else if (should_request_poll && poll_request_id_ == 0) {
    poll_request_time_ = runtime_.get_time();
    poll_request_id_ = send_poll_request_();
  }
  return is_complete;
}

void RateMonitor::finish_round(Time now) {
  in_round_ = false;
  const MonitoredRail& fastest =
      *std::ranges::max_element(rails_, {}, [&](const MonitoredRail& monitored) {
        return monitored.round_bytes != 0 ? get_round_rate(monitored) : 0;
      });
  bool should_repeat = false;
  for (MonitoredRail& monitored : rails_) {
    if (monitored.round_bytes == 0) continue;
    evaluate_rail(monitored, fastest);
    // A degraded rail is idle between rounds, so TCP's first burst is limited by slow start.
    should_repeat |= monitored.rail->is_degraded() ? !is_repeat_round_ : monitored.slow_score != 0;
  }
  is_repeat_round_ = should_repeat;
  next_round_time_ = now + (should_repeat ? kRepeatInterval : interval_);
}

void RateMonitor::evaluate_rail(MonitoredRail& monitored, const MonitoredRail& fastest) {
  Rail& rail = *monitored.rail;
  const Rail& fastest_rail = *fastest.rail;
  const double rate = get_round_rate(monitored);
  const double expected_rate =
      get_round_rate(fastest) * std::min(rail.probed_rate / fastest_rail.probed_rate, 1.0);
  // A rail with fewer bytes has a larger share of latency, so it is never slow if it finishes
  // first.
  const auto get_time_limit = [&](double slowdown) {
    return std::max(monitored.round_bytes / expected_rate * slowdown, get_elapsed_seconds(fastest));
  };
  const Time pending_time =
      needs_receiver_poll(rail) ? monitored.confirmed_pending_time : rail.burst.last_pending_time;
  if (to_seconds(pending_time - round_start_) > get_time_limit(Rail::kDegradedSlowdown)) {
    monitored.slow_rate = std::max(monitored.slow_rate, rate);
    monitored.slow_score = std::min(monitored.slow_score + 2, kDegradedScore);
    if (!rail.is_degraded() && monitored.slow_score < kDegradedScore) return;
    if (!rail.is_degraded()) {
      log_queue_.push(
          concat("the rail ", rail.endpoints, " is degraded: it sends at about ", format_rate(rate),
                 ", and ", fastest_rail.name, " at ", format_rate(get_round_rate(fastest)),
                 ". Traffic moves to the faster rails. Check its cable and its ports"),
          {"rail_degraded", peer_, rail.name});
    }
    channel_.set_degraded_rate(rail,
                               fastest_rail.get_current_rate() * rate / get_round_rate(fastest));
  } else if (get_elapsed_seconds(monitored) <= get_time_limit(kMaxHealthySlowdown) &&
             rate > 2 * monitored.slow_rate) {  // Otherwise a late peer may have delayed all rails.
    monitored.slow_score = 0;
    monitored.slow_rate = 0;
    if (!rail.is_degraded()) return;
    log_queue_.push(concat("the rail ", rail.endpoints,
                           " is no longer degraded: it sends at about ", format_rate(rate)),
                    {"rail_rate_recovered", peer_, rail.name});
    channel_.set_degraded_rate(rail, 0);
  } else if (!rail.is_degraded() && monitored.slow_score != 0) {
    if (--monitored.slow_score == 0) monitored.slow_rate = 0;
  }
}

}  // namespace allrail
