#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "base/flag.h"
#include "base/queue.h"
#include "fabric/rate_estimator.h"
#include "link/link.h"

namespace allrail {

// A verified link and its properties, as provided by start-up.
struct RailSpec {
  // May be null if `reconnect` is set. The rail then starts down, and comes up once `reconnect`
  // succeeds at both ends and the new link passes its probe.
  std::unique_ptr<Link> link;
  std::string name;       // The local device or interface.
  std::string endpoints;  // Both ends' devices and addresses, for messages.
  double bytes_per_second = 0;
  bool standby = false;           // Used only while every other kind of rail is down.
  ReconnectFunction reconnect{};  // Empty for a link that cannot fail.
  // Routed through other ranks. Must be the last rail; preferred over standby rails.
  bool relayed = false;
  std::string error{};  // Why `link` is null.
};

// A write and the channel's options for it.
struct WriteRequest {
  Write write;
  bool striped = false;  // Sent on the rail with the earliest estimated completion.
  // The source is the caller's memory. See Channel::supports_zero_copy.
  bool zero_copy = false;
  bool is_ping = false;  // Only requests an ACK, and is never resent. Nothing reads its payload.
  // Posted by the relay. It is never sent on the relayed rail, and no call waits for it.
  bool is_relay_hop = false;
};

// One network path to one peer. Its link is replaced on each reconnect. Requires the progress lock
// unless noted otherwise.
struct Rail {
  enum class State : uint8_t {
    kUp,
    kStandby,  // Open and unused.
    // The local end is closed. In-flight writes wait for the peer's kFenceResponse.
    kFencing,
    kDown,  // Both ends are closed and nothing is in flight.
  };

  // The timing of a burst of pings. See RateMonitor.
  struct Burst {
    bool is_pending() const { return end_count != 0; }

    uint64_t end_count = 0;  // It completes when `completed_count` reaches this.
    Time last_pending_time{};
    Time completion_time{};
  };

  // A rail is degraded if it is slower than expected by this factor.
  static constexpr double kDegradedSlowdown = 3;

  explicit Rail(RailSpec spec)
      : link(std::move(spec.link)),
        reconnect(std::move(spec.reconnect)),
        name(std::move(spec.name)),
        endpoints(std::move(spec.endpoints)),
        standby(spec.standby),
        relayed(spec.relayed),
        rate_estimator(spec.bytes_per_second),
        probed_rate(rate_estimator.get_bytes_per_second()),
        is_probed(link != nullptr),
        error_(std::move(spec.error)) {
    if (spec.bytes_per_second > 0) publish_rate();
  }

  bool is_degraded() const { return degraded_rate != 0; }
  double get_current_rate() const { return is_degraded() ? degraded_rate : probed_rate; }
  // Updates `current_rate` and `degraded`.
  void publish_rate() {
    current_rate.set(static_cast<uint64_t>(get_current_rate()));
    degraded = is_degraded();
  }
  uint64_t get_posted_count() const { return completed_count + in_flight.size(); }
  // A byte count that increases while the link makes progress.
  uint64_t get_progress_bytes() const { return bytes_acknowledged + link->get_transferred_bytes(); }

  std::unique_ptr<Link> link;         // Null while fencing or down.
  std::unique_ptr<Link> fenced_link;  // The previous link, until the Reconnector destroys it.
  ReconnectFunction reconnect;
  const std::string name;
  const std::string endpoints;
  const bool standby;
  const bool relayed;
  RateEstimator rate_estimator;
  double probed_rate;        // From the last probe, in bytes per second.
  bool is_probed;            // Whether it has had a link. Until then `probed_rate` is a default.
  double degraded_rate = 0;  // In bytes per second. 0 unless the rail is degraded.
  Queue<WriteRequest, Link::kMaxInFlight> in_flight;  // Kept until acknowledged.
  bool link_failed = false;
  size_t ping_count = 0;         // Number of pings in `in_flight`.
  uint64_t completed_count = 0;  // Writes and pings that its links have acknowledged.
  uint64_t bytes_acknowledged = 0;
  Burst burst;
  uint64_t generation = 0;  // Identifies the current link. Equal at both ends.

  // Any thread may read the remaining members.
  std::atomic<State> state = State::kDown;
  Counter bytes_sent;
  Counter failover_count;
  Counter current_rate;  // In bytes per second. 0 if it was never measured.
  std::atomic<bool> degraded = false;

  void set_error(std::string text) {
    const std::scoped_lock lock(mutex_);
    error_ = std::move(text);
  }

  std::string get_error() const {
    const std::scoped_lock lock(mutex_);
    return error_;
  }

  const char* get_state_name() const {
    const State current_state = state;
    if (current_state == State::kUp) return "up";
    return current_state == State::kStandby ? "standby" : "down";
  }

 private:
  mutable std::mutex mutex_;
  std::string error_;  // Why the rail is down.
};

}  // namespace allrail
