// Detects a rail that works, but at a fraction of its rate, and detects its repair.
//
// Small writes are not timed, and a rail that is avoided carries none. So while a channel has
// traffic, it periodically sends a burst of pings with payload on all active rails at once, and
// compares their times. A late peer delays all rails alike. Scheduling cannot make one rail look
// slow either, because the comparison takes the fastest rail's time from the first poll that saw it
// complete, and another rail's time from the last poll that saw it pending.
#pragma once

#include <functional>
#include <vector>

#include "fabric/channel.h"
#include "fabric/log_queue.h"
#include "fabric/probe.h"

namespace allrail {

// Requires the progress lock.
class RateMonitor {
 public:
  // `send_poll_request` sends a kPollRequest to the peer and returns its ID. `peer_count` is the
  // number of channels that may share this rank's devices.
  RateMonitor(Runtime& runtime, Channel& channel, int peer, size_t peer_count, LogQueue& log_queue,
              std::function<uint64_t()> send_poll_request);

  // The rail's bursts use its partition of the probe buffer, which is idle while the rail is up.
  void add_rail(Rail& rail, const ProbeTask& probe_task);
  // Starts or evaluates a round of bursts, and returns the time of its next call. The links must
  // have been polled since kPollResponse `last_poll_response` arrived.
  Time check_rates(uint64_t last_poll_response);

 private:
  struct MonitoredRail {
    Rail* rail;
    Write ping;
    uint64_t generation = 0;  // The link that the remaining members describe.
    // The burst and the striped writes ahead of it. 0 if the rail is not in the current round.
    double round_bytes = 0;
    Time confirmed_pending_time{};  // The burst was pending after the peer polled at this time.
    int slow_score = 0;
    double slow_rate = 0;  // The best rate in the rounds that raised `slow_score`.
  };

  void start_round(Time now);
  // Returns whether every burst has completed.
  bool advance_round(uint64_t last_poll_response);
  void finish_round(Time now);
  void evaluate_rail(MonitoredRail& monitored, const MonitoredRail& fastest);
  double get_elapsed_seconds(const MonitoredRail& monitored) const {
    return to_seconds(monitored.rail->burst.completion_time - round_start_);
  }
  double get_round_rate(const MonitoredRail& monitored) const {
    return monitored.round_bytes / get_elapsed_seconds(monitored);
  }

  Runtime& runtime_;
  Channel& channel_;
  const int peer_;
  const size_t peer_count_;
  LogQueue& log_queue_;
  const std::function<uint64_t()> send_poll_request_;
  std::vector<MonitoredRail> rails_;
  uint64_t bytes_sent_ = 0;  // On all rails, at the start of the last round.
  bool in_round_ = false;
  bool is_repeat_round_ = false;
  Duration interval_;
  Time round_start_;
  Time next_round_time_;
  uint64_t poll_request_id_ = 0;  // 0 if none is outstanding.
  Time poll_request_time_;
};

}  // namespace allrail
