#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>

#include "control/control_plane.h"
#include "fabric/probe.h"
#include "fabric/rail.h"

namespace allrail {

// Reconnects one rail. Connecting can block for a second, so it runs on its own thread, which
// exists only while the rail is down. The lower rank is the leader: it numbers and schedules the
// attempts. In each attempt the two ends exchange connection parameters, connect, probe the new
// link and agree on the result.
class Reconnector {
 public:
  struct RestoredLink {
    std::unique_ptr<Link> link;
    uint64_t generation;
    double bytes_per_second;
  };

  // `probe_task` specifies the buffers for this rail's probes.
  Reconnector(Runtime& runtime, ControlPlane& control, int peer, bool is_leader, uint8_t rail_index,
              Rail& rail, ProbeTask probe_task);
  Reconnector(const Reconnector&) = delete;
  Reconnector& operator=(const Reconnector&) = delete;
  ~Reconnector() { stop(); }

  // The following methods require the progress lock. While another rail is up, the first attempt is
  // delayed by `hold_down`.
  void start(Duration hold_down);
  void request_stop();
  void stop();
  std::optional<RestoredLink> take_restored_link();
  // Whether the local end of link `generation` may be open but is not installed in the rail yet.
  bool owns_generation(uint64_t generation) const;

  // The next two methods are thread-safe.
  void handle_message(const ControlMessage& message);
  // The rate of the best rail that is up, or 0.
  void set_best_active_rate(double bytes_per_second) { best_active_rate_ = bytes_per_second; }

 private:
  void run_reconnect_loop(Duration hold_down, double old_rate);
  bool wait_for_attempt(Time start_time, Duration hold_down);
  RestoredLink attempt_reconnect(double old_rate);
  std::string exchange_data(const std::string& local_data);

  Runtime& runtime_;
  ControlPlane& control_;
  const int peer_;
  const bool is_leader_;
  const uint8_t rail_index_;
  Rail& rail_;
  const ProbeTask probe_task_;
  std::atomic<double> best_active_rate_ = 0;
  std::unique_ptr<Runtime::Thread> thread_;
  uint8_t stage_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  bool attempting_ = false;
  uint64_t attempt_ = 0;
  uint64_t remote_attempt_ = 0;
  std::map<uint8_t, std::string> remote_stages_;
  std::optional<RestoredLink> restored_;
};

}  // namespace allrail
