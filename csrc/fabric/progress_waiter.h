#pragma once

#include <functional>
#include <mutex>
#include <string>

#include "fabric/fabric.h"

namespace allrail {

// Callbacks from a ProgressWaiter to the calling thread. The progress lock is not held during
// `is_interrupted`, so it may run any code, including code that closes the group.
class Caller {
 public:
  virtual ~Caller() = default;
  // Signals that the call is about to block. May be called more than once.
  virtual void notify_blocking() {}
  virtual bool is_interrupted() { return false; }
};

// RDMA, GPU and shared-memory writes raise no event, so the waiter polls. Each sleep lasts `elapsed
// / sleep_divisor`, clamped to [`min_sleep`, `max_sleep`], which bounds the added latency.
struct BackoffPolicy {
  uint64_t spin_count = 400;  // About 10 us on shared memory, more if a poll is a system call.
  Duration yield_duration = 2ms;
  uint64_t polls_per_yield = 1;
  int sleep_divisor = 16;
  Duration min_sleep = 0ms;
  Duration max_sleep = 4ms;
};

// How a thread continues after a poll without progress. By default it polls again at once.
struct Backoff {
  bool should_yield = false;
  Duration sleep_time{};
};

// Long enough for a thread that is blocked on a mutex to wake up and acquire it.
constexpr Duration kLockHandoffDelay = 50us;

// If `failure` is the group's first and is a mismatch, queries the peers and appends each rank's
// calls to its message. Takes one round trip, or 250 ms if a peer does not respond.
void describe_mismatched_calls(Fabric& fabric, Failure& failure);

// Holds the progress lock for one call and implements its waiting: spin, then yield, then sleep.
class ProgressWaiter {
 public:
  // Throws if the group has failed. `timeout` limits the wait for a peer that is alive but late.
  // With Duration::max(), the caller must enforce its own timeout.
  ProgressWaiter(Fabric& fabric, Caller& caller, const char* operation, Duration timeout,
                 const BackoffPolicy& backoff = {});

  void set_sequence(uint64_t sequence) { sequence_ = sequence; }
  void notify_blocking() { caller_.notify_blocking(); }
  // Records that the call made progress, which resets the backoff and the timeouts.
  void record_progress() {
    idle_polls_ = 0;
    backing_off_ = stalled_ = false;
  }
  // The next two methods are for a thread that monitors operations which run elsewhere.
  void reset_stall_timer() { stalled_ = false; }
  void monitor_operation(const char* operation, uint64_t sequence, Duration timeout, bool is_new);

  // Polls the links. Returns whether there was any traffic, including pings.
  bool poll() {
    const bool progressed = fabric_.poll();
    if (progressed) idle_polls_ = 0;
    return progressed;
  }

  // Call after a poll without progress. May release the progress lock temporarily. Throws if the
  // call cannot finish. `awaited` are the ranks that block the call now. `get_needed()` returns all
  // ranks that it still depends on.
  template <class GetNeeded>
  void wait_idle(RankSet awaited, GetNeeded get_needed) {
    if (++idle_polls_ <= backoff_.spin_count) {
      cpu_relax();
    } else if (back_off(awaited)) {
      check_peers(awaited, get_needed());
    }
  }

  // Like `wait_idle`, for a thread that serves several fabrics and so does the waiting itself.
  template <class GetNeeded>
  Backoff check_idle(RankSet awaited, GetNeeded get_needed) {
    if (++idle_polls_ <= backoff_.spin_count) return {};
    const Time now = fabric_.get_runtime().get_time();
    const std::optional<Backoff> backoff = choose_backoff(now, awaited);
    if (backoff && now >= next_check_time_) check_peers(awaited, get_needed());
    return backoff.value_or(Backoff{});
  }
  // Such a thread holds the progress lock only while it serves this fabric. `acquire_progress_lock`
  // throws if the fabric is closed.
  void acquire_progress_lock();
  bool try_acquire_progress_lock() { return progress_lock_.try_lock(); }
  void release_progress_lock() { progress_lock_.unlock(); }

  // Waits until all writes posted to `peers` can be delivered without further polling by this
  // thread.
  void flush(RankSet peers) {
    fabric_.forward_frames();
    while (const RankSet pending_peers = fabric_.get_pending_peers(peers)) {
      if (!poll()) wait_idle(pending_peers, [=] { return pending_peers; });
    }
  }

  // Runs `callback` without the progress lock. If it throws, this rank cannot stay synchronized
  // with its peers, so the group fails.
  void run_unlocked(const std::function<void()>& callback);

  // Fails the group, and throws its first failure.
  [[noreturn]] void fail(Failure failure);

 private:
  std::optional<Backoff> choose_backoff(Time now, RankSet awaited);
  bool back_off(RankSet awaited);
  void check_peers(RankSet awaited, RankSet needed);
  bool poll_reports(Time now);
  std::string describe_late_peers(RankSet awaited) const;

  Fabric& fabric_;
  Caller& caller_;
  std::unique_lock<std::mutex> progress_lock_;
  const char* operation_;
  uint64_t sequence_ = 0;
  Duration timeout_;
  BackoffPolicy backoff_;
  uint64_t idle_polls_ = 0;
  bool backing_off_ = false;
  bool stalled_ = false;
  Time backoff_start_;
  Time stall_start_;
  Time next_failover_time_;
  Time next_check_time_;
  Duration next_warning_{};
  bool failure_pending_ = false;
  uint64_t report_request_id_ = 0;  // For the next warning or the timeout. Zero until one is due.
  Time report_deadline_;
};

}  // namespace allrail
