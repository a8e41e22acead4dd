// Simulated rails. A link delivers in order, and each rail has its own timing, so writes are
// reordered across rails.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "link/link.h"
#include "scheduler.h"

namespace allrail::simulation {

enum class Delivery : uint8_t {
  kOnArrival,  // A NIC writes the payload and the flag, and acknowledges them.
  // A NIC writes the payload and acknowledges it. The receiver's poll or fence stores the flag.
  kFlagOnPoll,
  kOnPoll,  // As with TCP, the receiver's poll does everything.
};
constexpr size_t kDeliveryCount = 3;

struct NetworkOptions {
  Mutation mutation = Mutation::kNone;
  // One link call in this many deschedules its thread. Never if 0.
  size_t preemption_period = 0;
  std::function<bool()> is_any_rail_fencing{};
};

// The network path of one rail between two ranks, which outlives the rail's links. Its ends have
// the indices 0 and 1.
class NetworkPath {
 public:
  struct Properties {
    double bytes_per_second;
    Duration latency;
    Delivery delivery;
  };

  struct End {
    Process* process;
    // The remaining members are as in PeerBuffers.
    MemorySpan recv_buffer;
    size_t ping_flag_offset;
    size_t probe_offset;
    size_t probe_size;
  };

  NetworkPath(Scheduler& scheduler, const NetworkOptions& options, Properties properties,
              std::array<End, 2> ends)
      : scheduler_(scheduler), options_(options), properties_(properties), ends_(std::move(ends)) {}

  // Returns one end of the connection that start-up made.
  std::unique_ptr<Link> make_initial_link(size_t end) { return make_link(end, {}); }
  ReconnectFunction make_reconnect(size_t end);
  // Replaces the fault of the writes that `end` sends.
  void inject_fault(size_t end, Fault fault, Duration duration);

 private:
  class Connection;
  class SimulatedLink;
  using ConnectionId = std::array<uint64_t, 2>;  // A random number from each end.

  struct ActiveFault {
    Fault fault = Fault::kNone;
    Time end_time;
    bool has_fired = false;
  };

  std::unique_ptr<Link> make_link(size_t end, ConnectionId id);
  // Returns whether `fault` is active at `end`, and if so counts it as fired.
  bool fire_if_active(size_t end, Fault fault);

  Scheduler& scheduler_;
  const NetworkOptions& options_;
  const Properties properties_;
  const std::array<End, 2> ends_;
  std::array<ActiveFault, 2> faults_{};
  std::map<ConnectionId, std::shared_ptr<Connection>> half_open_connections_;
};

}  // namespace allrail::simulation
