#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/ranks.h"
#include "base/runtime.h"
#include "control/control_path.h"
#include "fabric/call_inspector.h"
#include "fabric/fabric_options.h"
#include "fabric/failover/recovery.h"
#include "fabric/relay/router.h"

namespace allrail {

// The connections that start-up established.
struct PeerConnections {
  struct Peer {
    std::vector<RailSpec> rails;
    std::vector<ControlSpec> control;
  };

  std::vector<Peer> peers;            // Indexed by rank. This rank's entry is empty.
  std::vector<Fd> listeners{};        // Accept reconnections of control paths.
  std::vector<RankSet> neighbours{};  // Indexed by rank. Empty unless the group relays.
  // If set, it carries the control messages in place of `Peer::control` and `listeners`.
  std::unique_ptr<ControlTransport> control_transport{};
};

// The payloads of received kSubgroup messages, each with its sender.
using SubgroupMessageQueue = BlockingQueue<std::pair<int, std::string>>;

// One rank's channels to all of its peers, their health, and the group's first failure.
//
// The thread that holds the progress lock owns the channels. During a call that is the calling
// thread, since a hand-off to another thread costs more than a small all-reduce. Between calls the
// progress thread takes the lock periodically.
//
// The fabric of a subgroup may end with relay-only ranks, which forward the members' writes but run
// no protocol. `size` and `get_peers` exclude them.
class Fabric {
 public:
  Fabric(FabricOptions options, PeerConnections connections,
         const std::function<PeerBuffers(int peer)>& get_peer_buffers, int relay_only_count = 0);
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  ~Fabric() { close(); }

  const FabricOptions& get_options() const { return options_; }
  Runtime& get_runtime() const { return *options_.runtime; }
  int get_rank() const { return options_.rank; }
  int size() const { return member_count_; }
  RankSet get_peers() const { return member_peers_; }
  RankSet get_all_peers() const { return peers_; }  // Includes the relay-only ranks.
  std::mutex& get_progress_lock() { return progress_lock_; }
  // Blocks until the progress lock is acquired. Makes a holder that is only polling yield it.
  std::unique_lock<std::mutex> acquire_progress_lock();
  bool has_lock_waiters() const { return lock_waiter_count_.load(std::memory_order_relaxed) != 0; }
  Channel& get_channel(int peer) const { return *channels_[static_cast<size_t>(peer)]; }

  // The following methods require the progress lock.
  bool poll();
  // Forwards the relay frames received so far. Called before a call returns.
  void forward_frames() {
    if (router_) router_->poll();
  }
  // Visits `candidates` in send order: relayed peers first, so a neighbour receives the frames that
  // it must forward before its own data.
  template <class Visit>
  void for_each_peer(RankSet candidates, Visit visit) const {
    const RankSet relayed_peers = router_ ? router_->get_relayed_peers() & candidates : 0;
    for (RankSet remaining = candidates; remaining != 0;) {
      const int peer = std::countr_zero((remaining & relayed_peers) != 0 ? remaining & relayed_peers
                                                                         : remaining);
      remaining &= ~make_rank_mask(peer);
      visit(peer);
    }
  }
  RankSet get_pending_peers(RankSet candidates) const noexcept;
  size_t get_pollfds(std::span<pollfd> events) const noexcept;
  // Pings the rails to `awaited` every `ping_interval`, and all others every kIdlePingInterval.
  void run_failover(RankSet awaited, Duration ping_interval);
  // Runs failover if the progress thread requested it because a caller held the progress lock.
  void run_deferred_failover() {
    if (failover_requested_.load(std::memory_order_relaxed)) run_failover(0, {});
  }
  // Halts every channel and stops failover. Called after a call has failed.
  void halt();
  // While set, an exited local peer's memory stays mapped, since it may hold unread chunks.
  void set_in_collective(bool in_collective) { in_collective_ = in_collective; }
  bool is_closed() const { return closed_; }

  // The remaining methods are thread-safe.
  Counter& get_sequence() { return sequence_; }
  PeerStatus get_peer_status(int peer) const { return control_.get_peer_status(peer); }
  // Returns the failure for a call that needs `peer`, or nullopt while `peer` is alive and
  // reachable.
  std::optional<Failure> get_peer_failure(int peer) const;
  std::string describe_rails(int peer) const;
  // The neighbours through which writes to `peer` are relayed now.
  RankSet get_first_hops(int peer) const { return router_ ? router_->get_first_hops(peer) : 0; }

  // `inspector` must outlive `close`.
  void set_inspector(CallInspector* inspector) { inspector_ = inspector; }
  CallInspector* get_inspector() const { return inspector_; }
  void send_control_message(int peer, ControlMessage message) {
    control_.send(peer, std::move(message));
  }

  // Regrouping uses the control plane, which keeps running after a failure. The latest message of
  // each rank is kept for even rounds and for odd rounds.
  void send_regroup_message(bool is_odd_round, std::string text);
  std::array<std::string, 2> get_regroup_messages(int peer) const;
  // Stopped by `close`.
  const std::shared_ptr<SubgroupMessageQueue>& get_subgroup_messages() const {
    return subgroup_messages_;
  }

  // Records `failure` and broadcasts it to all peers, unless a failure is already recorded.
  void fail(Failure failure);
  void fail(Failure failure, const char* operation, uint64_t sequence);
  bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  Failure get_failure() const;
  [[noreturn]] void throw_failure() const { throw Error(get_failure()); }

  // Waits, for at most the peer timeout, until all writes are acknowledged. Then sends kClose and
  // destroys the links. A concurrent call sees `is_closed()` when it next acquires the progress
  // lock.
  void close();
  // Closes the inherited sockets in a forked child, so that peers can still detect the parent's
  // death. No other method may be called afterwards, not even the destructor.
  void close_after_fork();

 private:
  Time get_time() const { return get_runtime().get_time(); }
  Recovery& get_recovery(int peer) const { return *recoveries_[static_cast<size_t>(peer)]; }
  bool record_failure(Failure failure);
  void handle_control_message(int sender, ControlMessage message);
  RankSet get_exited_peers(Time now) const;
  void release_peer(int peer);
  void drain_channels();
  void run_progress_loop();

  const FabricOptions options_;
  const int member_count_;
  RankSet peers_ = 0;
  RankSet member_peers_ = 0;
  RankSet failover_peers_ = 0;  // The peers whose links can fail, and so have a Recovery.
  RankSet remote_peers_ = 0;    // `failover_peers_` plus the peers reachable only by relay.
  std::atomic<RankSet> released_ = 0;
  std::vector<std::unique_ptr<Channel>> channels_;
  ControlPlane control_;
  std::unique_ptr<Router> router_;
  std::vector<std::unique_ptr<Recovery>> recoveries_;
  Counter sequence_;
  std::mutex progress_lock_;
  std::atomic<int> lock_waiter_count_ = 0;
  bool halted_ = false;
  bool in_collective_ = false;
  bool closed_ = false;
  std::atomic<bool> failover_requested_ = false;
  std::atomic<Time> next_failover_time_{};
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<CallInspector*> inspector_ = nullptr;
  mutable std::mutex mutex_;  // Guards `failure_` and `regroup_messages_`.
  Failure failure_;
  std::vector<std::array<std::string, 2>> regroup_messages_;
  const std::shared_ptr<SubgroupMessageQueue> subgroup_messages_ =
      std::make_shared<SubgroupMessageQueue>();
  std::unique_ptr<Runtime::Thread> progress_thread_;
};

}  // namespace allrail
