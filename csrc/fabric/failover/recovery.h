// Failover between this rank and one peer, modelled in spec/failover.pml.
//
// A write on a failed link may have been delivered, and a write on an abandoned link may still be
// delivered later. So both ends first fence a suspect link by closing it, and only then does the
// receiver report which writes it has. The sender resends exactly the others. Their slots and
// staging buffers cannot have been reused, since the receiver has not consumed them. A false
// positive costs one such exchange and a reconnect.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "fabric/channel.h"
#include "fabric/fabric_options.h"
#include "fabric/failover/rail_watchdog.h"
#include "fabric/failover/rate_monitor.h"
#include "fabric/failover/reconnector.h"
#include "fabric/peer_buffers.h"

namespace allrail {

class Recovery {
 public:
  // Starts to reconnect the rails that have no link.
  Recovery(const FabricOptions& options, int peer, size_t peer_count, Channel& channel,
           ControlPlane& control, const PeerBuffers& buffers);

  // Thread-safe.
  void enqueue_message(ControlMessage message);

  // The remaining methods require the progress lock. run_failover handles queued messages and
  // expired timers, pings each rail that has not been pinged for `ping_interval`, and returns the
  // time of its next call.
  Time run_failover(Time now, Duration ping_interval);
  // Makes the peer poll its links immediately, so that it acknowledges the writes it has received.
  // Returns the request's ID.
  uint64_t send_poll_request();
  void request_stop();
  void stop();

 private:
  struct RailHealth {
    std::unique_ptr<Reconnector> reconnector;
    Time last_ping_time;
    RailWatchdog watchdog{};
    uint64_t watched_count = 0;  // The watchdog runs until `Rail::completed_count` reaches this.
    Time up_since{};
    Time next_fence_time{};
    int flap_count = 0;
  };

  Rail& get_rail(size_t index) const { return *channel_.get_rails()[index]; }
  void handle_message(const ControlMessage& message, Time now);
  Time check_open_rail(size_t index, Time now, Duration ping_interval);
  void start_watchdog(size_t index, Time now);
  uint64_t count_sibling_completions(const Rail& rail) const;
  void ping_with_siblings(Rail& rail);
  void fence_rail(size_t index, std::string error);
  void send_fence_request(size_t index, Time now);
  void handle_fence_request(const ControlMessage& request);
  void handle_fence_response(const ControlMessage& response, Time now);
  void restore_rail(size_t index, Reconnector::RestoredLink restored, Time now);
  std::string describe_route() const;

  const int peer_;
  const bool oversubscribed_;
  Channel& channel_;
  ControlPlane& control_;
  LogQueue& log_queue_;
  MemorySpan recv_buffer_;
  std::vector<RailHealth> health_;
  RateMonitor rate_monitor_;
  uint64_t last_poll_request_ = 0;
  uint64_t last_poll_response_ = 0;
  bool stopped_ = false;

  std::mutex mutex_;  // Guards `messages_`, and `health_` against `stop`.
  std::vector<ControlMessage> messages_;
};

}  // namespace allrail
