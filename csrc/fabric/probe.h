// Verifies and measures links with test data before a group uses them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/memory.h"
#include "base/runtime.h"
#include "link/link.h"

namespace allrail {

// Both ends of a link run the same task, with the seeds swapped.
struct ProbeTask {
  size_t get_partition_size() const;
  size_t get_partition_offset() const {
    return buffer_offset + partition_index * get_partition_size();
  }

  Link* link = nullptr;
  MemorySpan recv_buffer;  // The same buffers that normal traffic with this peer uses.
  MemorySpan send_buffer;
  size_t buffer_offset = 0;  // The range of both buffers that probes may use.
  size_t buffer_size = recv_buffer.size;
  size_t partition_index = 0;  // Each link to a peer uses its own partition of that range.
  size_t partition_count = 1;
  uint64_t send_seed = 0;
  uint64_t receive_seed = 0;
  Duration timeout{};  // The probe fails when no link has made progress for this long.
  // If set, latency and bidirectional bandwidth are also measured, after this delay. Different
  // delays keep links that share a cable from disturbing each other's measurements.
  std::optional<Duration> measure_delay{};
};

struct ProbeResult {
  bool small_arrived = false;  // A write that fits in one packet at any MTU.
  bool large_arrived = false;  // A write of several full packets.
  bool intact = false;
  bool finished = false;  // Both ends have had all of their writes acknowledged.
  double bytes_per_second = 0;
  double round_trip_seconds = 0;  // Minimum time from a small write to its ACK.
  std::string error;
};

// Probes all links concurrently. A link whose result is `finished` has no writes in flight.
std::vector<ProbeResult> run_probes(std::span<const ProbeTask> tasks,
                                    Runtime& runtime = get_system_runtime());

}  // namespace allrail
