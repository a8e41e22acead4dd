#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/clock.h"

namespace allrail {

// Detects a dead or very slow rail from an unacknowledged ping. NIC and kernel retries take
// seconds, so the watchdog uses its own, shorter timeout.
//
// A busy or descheduled peer does not acknowledge pings either. So after each missed period the
// peer gets a kPollRequest on the control path, and the next period starts only when it confirms
// that it has polled its links.
//
// A switch can pause all rails at once, and a failover then gains nothing. So a rail is fenced
// after a few periods only if a sibling rail works meanwhile, and otherwise after kMaxPause.
class RailWatchdog {
 public:
  enum class Action : uint8_t {
    kWait,
    // Ping this rail again, since a later packet makes the receiver report a lost one. Ping its
    // siblings too, and send a kPollRequest.
    kPingAndRequestPoll,
    kRepeatPollRequest,
    kFenceRail,
  };

  // Cumulative counts.
  struct Progress {
    uint64_t bytes = 0;                // Transferred on this rail.
    uint64_t sibling_completions = 0;  // Writes completed on its siblings.
  };

  // Until the ping is acknowledged, the rail must transfer `min_bytes` in each `period`.
  void start(Time now, Duration period, uint64_t min_bytes, uint64_t progress_bytes) {
    *this = {};
    period_ = period;
    min_bytes_ = min_bytes;
    progress_bytes_ = progress_bytes;
    start_period(now);
  }

  // `last_response_id` is the ID of the peer's latest kPollResponse. `next_request_id` is the ID
  // that a new kPollRequest would get.
  Action check_progress(Time now, Progress progress, uint64_t last_response_id,
                        uint64_t next_request_id) {
    // The rail gets one more ping and a full period after a sibling has responded. A sibling that
    // responds only later was paused too, and rails resume at different times.
    if (missed_periods_ != 0 && missed_periods_ <= kMinMissedPeriods && max_missed_periods_ == 0 &&
        progress.sibling_completions != sibling_completions_ && now < sibling_deadline_)
      max_missed_periods_ = missed_periods_ + 2;
    if (pending_request_id_ != 0 && last_response_id >= pending_request_id_) start_period(now);
    if (now < deadline_) return Action::kWait;
    deadline_ = now + kPollRetryInterval;
    if (pending_request_id_ != 0) return Action::kRepeatPollRequest;
    if (progress.bytes - std::exchange(progress_bytes_, progress.bytes) >= min_bytes_) {
      start(now, period_, min_bytes_, progress.bytes);
      return Action::kWait;
    }
    if (++missed_periods_ == 1) {
      sibling_completions_ = progress.sibling_completions;
      sibling_deadline_ = now + kMinMissedPeriods * period_ + kMaxSiblingDelay;
    }
    missed_time_ += now - period_start_;
    if (missed_periods_ == max_missed_periods_ ||
        (missed_periods_ >= kMinMissedPeriods && missed_time_ >= kMaxPause))
      return Action::kFenceRail;
    pending_request_id_ = next_request_id;
    return Action::kPingAndRequestPoll;
  }

  Time get_deadline() const { return deadline_; }

 private:
  static constexpr int kMinMissedPeriods = 3;
  // Switches tolerate PFC pauses of 200 ms, and a NIC retransmits a lost packet after 268 ms.
  static constexpr Duration kMaxPause = 300ms;
  // Periods grow to this length during a pause, which limits the number of pings.
  static constexpr Duration kPausedPeriod = 16ms;
  // A pause can stall the control path too, and then no further period is missed during it.
  static constexpr Duration kMaxSiblingDelay = 40ms;
  static constexpr Duration kPollRetryInterval = 100ms;

  void start_period(Time now) {
    pending_request_id_ = 0;
    period_start_ = now;
    deadline_ = now + std::max(period_, std::min(missed_time_ / 4, kPausedPeriod));
  }

  Duration period_{};
  uint64_t min_bytes_ = 0;
  uint64_t progress_bytes_ = 0;
  uint64_t sibling_completions_ = 0;  // At the end of the first missed period.
  Time sibling_deadline_;
  Time period_start_;
  Time deadline_;
  int missed_periods_ = 0;
  int max_missed_periods_ = 0;  // Set once a sibling has responded.
  Duration missed_time_{};
  uint64_t pending_request_id_ = 0;
};

}  // namespace allrail
