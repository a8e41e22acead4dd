#pragma once

#include <deque>
#include <vector>

#include "collective/communicator.h"
#include "gpu/shared.h"

namespace allrail::gpu {

// The host half of one group's kernels: posts staged steps, polls the links, runs sends and
// receives, and applies the same timeouts and failure checks as a CPU call's wait. Sets the abort
// flag when the group fails. Never calls CUDA.
class Proxy {
 public:
  // A kernel cannot wake a thread, so the proxy polls without sleeping for 20 ms, which covers the
  // gaps between an inference engine's calls. After that, sleeping adds under 1% to a gap and uses
  // under 2% of a core.
  static constexpr BackoffPolicy kBackoffPolicy{
      .yield_duration = 20ms, .polls_per_yield = 128, .sleep_divisor = 128, .max_sleep = 2ms};

  // `fifos` holds two entries per peer, in rank order: recv, then send.
  Proxy(Communicator& group, RankSet proxied_peers, HostControlBlock& control_block,
        std::span<P2pFifo> fifos);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { stop(); }

  // The next two methods are for the ProxyThread, which does not hold the progress lock.
  // Whether a kernel has started a call since the last `poll`.
  bool has_kernel_work() const;
  // Runs one iteration. If the result is a sleep, `wake_events` has the events that end it early.
  Backoff poll(Time now, std::vector<pollfd>& wake_events);

  // The next two methods require the progress lock. post_staged_steps() returns whether it posted
  // any step.
  bool post_staged_steps();
  void set_timeout(Duration timeout) { timeout_ = timeout; }

 private:
  // A P2pFifo and its active transfer.
  class P2pProxyOp final : public ChunkQueue {
   public:
    P2pProxyOp(P2pFifo& fifo, int peer) : fifo_(fifo), peer_(peer) {}

    // Starts a requested transfer or completes a finished one. Returns whether it did either.
    bool poll_transfer(P2pProtocol& protocol, ProgressWaiter& waiter);
    void remove_transfer(P2pProtocol& protocol);
    bool is_requested() const;
    const std::optional<Transfer>& get_transfer() const { return transfer_; }
    uint64_t get_sequence() const { return sequence_; }

    std::byte* front() override;
    void pop() override;

   private:
    P2pFifo& fifo_;
    int peer_;
    uint64_t call_count_ = 0;
    uint64_t sequence_ = 0;
    size_t chunk_index_ = 0;
    std::optional<Transfer> transfer_;
  };

  Backoff run_iteration(ProgressWaiter& waiter, Time now);
  void stop();
  RankSet monitor_collective(ProgressWaiter& waiter, Time now);
  RankSet monitor_transfers(ProgressWaiter& waiter, bool should_watch);

  Mesh& mesh_;
  Fabric& fabric_;
  StepProtocol& step_protocol_;
  P2pProtocol& p2p_;
  CallRecorder& recorder_;
  std::byte* const arena_;
  const RankSet proxied_peers_;
  HostControlBlock& control_block_;
  std::deque<P2pProxyOp> p2p_ops_;
  Duration timeout_;
  uint64_t end_step_ = 0;  // End step of the last collective that used the step protocol.
  // Sequence and end step of the collective that the waiter names in its errors.
  std::array<uint64_t, 2> watched_collective_{};
  const P2pProxyOp* watched_p2p_op_ = nullptr;
  uint64_t next_arrival_step_ = 0;  // All peers' chunks of earlier steps have arrived.
  Caller caller_;
  std::optional<ProgressWaiter> waiter_;  // Created by the first `poll`.
  bool is_busy_ = false;  // A kernel was waiting for this proxy or a peer in the last iteration.
  bool is_stopped_ = false;
};

// Fails the fabric if a kernel has reported a fault. Thread-safe.
void collect_fault(const HostControlBlock& control_block, Mesh& mesh);

}  // namespace allrail::gpu
