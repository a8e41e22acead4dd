#pragma once

#include "collective/call_ring.h"
#include "mesh/mesh.h"

namespace allrail {

// Records a rank's latest calls, the latency of its collectives, and how long they waited for the
// last peer to arrive. The methods require the progress lock unless noted otherwise.
//
// Two clock reads would add several percent to a small collective on shared memory. Such a call is
// timed only if it waits or is sampled. Otherwise it is counted with the latest sample's latency.
class CallRecorder {
 public:
  static constexpr size_t kCallCapacity = 64;
  // Bucket i counts latencies of up to 2^i microseconds. The last bucket has no upper bound.
  static constexpr size_t kBucketCount = 25;

  struct Statistics {
    std::vector<double> straggler_wait_seconds;  // Indexed by rank.
    std::array<uint64_t, kBucketCount> latency_counts;
    double latency_sum_seconds;
  };

  explicit CallRecorder(Mesh& mesh);

  // A collective on the CPU. `header` includes the sequence.
  void begin_collective(const Header& header, const Shape* shape) {
    call_index_ = calls_.push(header, shape, fabric_.get_peers());
    idle_poll_count_ = 0;
    if (--calls_until_sample_ < 0) start_timer();
  }
  void set_step_count(size_t step_count) {
    if (step_count > kMaxSampledSteps) exclude_from_sampling();
  }
  // Call after each poll without progress.
  void record_idle_poll(RankSet missing_peers, bool is_first_step) {
    if (++idle_poll_count_ >= untimed_poll_count_) record_wait(missing_peers, is_first_step);
  }
  // Call when a step has arrived from all peers.
  void record_arrival() {
    if (late_peers_ != 0) end_wait(get_time());
  }
  void end_collective() {
    calls_.set_awaited_peers(call_index_, 0);
    if (get_start_time() != Time{}) return stop_timer();
    latency_counts_[sample_bucket_].add(1);
    latency_sum_ns_.add(sample_ns_);
  }

  // A send or receive. `peer` is -1 for a receive from any peer. Returns the argument for
  // `end_transfer`.
  uint64_t begin_transfer(const Header& header, const Shape* shape, int peer) {
    return calls_.push(header, shape, peer < 0 ? fabric_.get_peers() : make_rank_mask(peer), peer);
  }
  void end_transfer(uint64_t call_index) { calls_.set_awaited_peers(call_index, 0); }

  // The proxy reports the GPU's latest collective in each iteration. Its latency and its wait are
  // the time for which the proxy saw it wait, so both are lower bounds.
  void observe_gpu_collective(Time now, uint64_t sequence, Operation operation, RankSet late_peers,
                              bool is_first_step);
  // Call before the CPU runs collective `sequence`, when the GPU has finished all earlier ones.
  void end_gpu_collectives(uint64_t sequence);
  // Calls launch(), which enqueues a GPU collective and returns whether any collective has been
  // captured in a graph. Until then the launch order gives each call's sequence, and so the
  // arguments of the calls that the proxy observes. Does not require the progress lock.
  template <class Launch>
  void record_launch(Header header, const Shape& shape, Launch launch) {
    const uint64_t sequence = std::max(launch_sequence_.get(), fabric_.get_sequence().get()) + 1;
    header.sequence_or_tag = static_cast<int64_t>(sequence);
    launches_.push(header, &shape, 0);
    if (launch()) has_captured_ = true;
    launch_sequence_.set(sequence);
  }

  // Forgets the calls of start-up. The fabric's sequence must have been reset.
  void reset();

  // The remaining methods are thread-safe.
  std::vector<CallRecord> read_calls() const;
  Statistics read_statistics() const;
  // When the pending collective started. Time{} if there is none, or if it is not timed yet.
  Time get_start_time() const { return start_time_.load(std::memory_order_relaxed); }

 private:
  static constexpr size_t kMaxSampledSteps = 4;

  Time get_time() const { return fabric_.get_runtime().get_time(); }
  void set_start_time(Time time) { start_time_.store(time, std::memory_order_relaxed); }
  void start_timer();
  void exclude_from_sampling();
  void stop_timer();
  void record_wait(RankSet missing_peers, bool is_first_step);
  void end_wait(Time now);
  size_t add_latency(Duration latency);
  void end_gpu_collective();

  Fabric& fabric_;
  const bool uses_sampling_;
  const uint64_t untimed_poll_count_;  // A wait is timed from this idle poll on.
  uint64_t call_index_ = 0;
  uint64_t idle_poll_count_ = 0;
  int64_t calls_until_sample_ = 0;
  bool is_sample_ = false;
  size_t sample_bucket_ = 0;
  uint64_t sample_ns_ = 0;
  std::atomic<Time> start_time_{};
  Time wait_start_;
  RankSet late_peers_ = 0;  // The peers that had not arrived at the last poll of a timed wait.
  Counter latency_sum_ns_;
  std::array<Counter, kBucketCount> latency_counts_;
  std::array<Counter, kMaxRanks> straggler_wait_ns_;
  CallRing<kCallCapacity> calls_;
  Counter first_call_index_;

  uint64_t gpu_sequence_ = 0;  // All collectives up to this one have been counted or are timed.
  Time gpu_start_time_;        // When the proxy first saw the timed collective. Time{} if none.
  Time gpu_wait_time_;         // When the proxy last saw the timed collective wait.
  Counter launch_sequence_;
  std::atomic<bool> has_captured_ = false;
  Counter first_launch_index_;
  CallRing<512> launches_;  // The CPU can be hundreds of launches ahead of the GPU.
};

}  // namespace allrail
