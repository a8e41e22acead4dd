#pragma once

#include "collective/compression_policy.h"
#include "collective/job.h"
#include "experts/expert_job.h"
#include "fabric/progress_waiter.h"

namespace allrail {

struct TransferRequest {
  int peer;
  Header header;
  std::byte* data;
};

// Runs a communicator's calls on GPU arrays. Calls return once they are enqueued on the array's
// stream. Any thread may call these methods, without holding the progress lock.
class Offload {
 public:
  // Kernel activity that the fabric's counters may not include.
  struct GpuCounters {
    uint64_t sequence = 0;
    std::array<uint64_t, kMaxRanks> bytes_sent{};
  };

  virtual ~Offload() = default;

  virtual void launch_collective(const Job& job, Stream stream) = 0;
  // An all_to_all with counts. `counts_row` is this rank's row of the CountTable. The send and
  // recv counts in `gpu_counts`, where not null, replace those in the row.
  virtual void launch_uneven_all_to_all(Job job, std::span<const int64_t> counts_row,
                                        std::array<const Array*, 2> gpu_counts, Stream stream) = 0;
  virtual void launch_expert_job(const ExpertJob& job, Stream stream) = 0;
  virtual void launch_transfer(int peer, const Header& header, const Array& x) = 0;
  // Runs all `requests` in one kernel, so that none waits for another to finish. Arrays must be
  // contiguous.
  virtual void launch_transfer_batch(std::span<const TransferRequest> requests, Stream stream) = 0;
  // Runs a kernel and waits for it. No collective may be in progress.
  virtual CodecSpeed measure_codec() = 0;
  virtual PackedCopy make_packed_copy(const Array& x) = 0;
  virtual bool is_capturing(Stream stream) = 0;
  // Begins or ends the section of the capture on `stream` in which the bodies of conditional nodes
  // are captured.
  virtual void set_nested_captures(Stream stream, bool nested) = 0;

  // The CPU may run collectives only while this lock is held. Locking waits for the enqueued GPU
  // collectives.
  virtual void lock_host_collectives(Caller& caller) = 0;
  virtual void unlock_host_collectives() noexcept = 0;
  // These two methods require a HostCollectiveLock and the progress lock.
  virtual void reset_counters() = 0;
  virtual void set_timeout(Duration timeout) = 0;

  // Fails the fabric if a kernel has reported a fault. Never waits for the GPU.
  virtual void collect_fault() = 0;
  virtual GpuCounters get_counters() = 0;
  virtual void close() noexcept = 0;

  // Whether a collective has been captured in a graph.
  bool has_captured() const { return has_captured_; }

 protected:
  void mark_captured() { has_captured_ = true; }

 private:
  std::atomic<bool> has_captured_ = false;
};

struct HostCollectiveUnlocker {
  void operator()(Offload* offload) const { offload->unlock_host_collectives(); }
};
using HostCollectiveLock = std::unique_ptr<Offload, HostCollectiveUnlocker>;

inline HostCollectiveLock acquire_host_collective_lock(Offload* offload, Caller& caller) {
  if (offload != nullptr) offload->lock_host_collectives(caller);
  return HostCollectiveLock(offload);
}

}  // namespace allrail
