#include "fabric/progress_waiter.h"

#include <array>

namespace allrail {
namespace {

// A call that has stalled for this long starts to run failover, which pings the rails that it waits
// on.
constexpr Duration kFailoverDelay = 2ms;
constexpr Duration kMinFailoverInterval = 500us;
constexpr Duration kMaxFailoverInterval = 4ms;
constexpr Duration kPeerCheckInterval = 25ms;
constexpr Duration kReportTimeout = 250ms;

}  // namespace

void describe_mismatched_calls(Fabric& fabric, Failure& failure) {
  CallInspector* inspector = fabric.get_inspector();
  if (failure.kind != ErrorKind::kMismatch || inspector == nullptr || fabric.has_failed()) return;
  const uint64_t request_id = inspector->request_reports();
  inspector->wait_for_reports(request_id, kReportTimeout);
  failure.message += ". " + inspector->describe_calls(request_id);
}

ProgressWaiter::ProgressWaiter(Fabric& fabric, Caller& caller, const char* operation,
                               Duration timeout, const BackoffPolicy& backoff)
    : fabric_(fabric),
      caller_(caller),
      progress_lock_(fabric.get_progress_lock(), std::try_to_lock),
      operation_(operation),
      timeout_(timeout),
      backoff_(backoff) {
  if (fabric.get_options().oversubscribed) backoff_.spin_count = 0, backoff_.polls_per_yield = 1;
  if (!progress_lock_) {
    caller_.notify_blocking();
    progress_lock_ = fabric_.acquire_progress_lock();
  }
  if (fabric_.has_failed()) fabric_.throw_failure();
  fabric_.run_deferred_failover();
}

void ProgressWaiter::monitor_operation(const char* operation, uint64_t sequence, Duration timeout,
                                       bool is_new) {
  operation_ = operation;
  sequence_ = sequence;
  timeout_ = timeout;
  if (!is_new) return;
  stalled_ = false;
  next_check_time_ = {};
}

void ProgressWaiter::fail(Failure failure) {
  describe_mismatched_calls(fabric_, failure);
  fabric_.fail(std::move(failure), operation_, sequence_);
  fabric_.halt();
  fabric_.throw_failure();
}

void ProgressWaiter::acquire_progress_lock() {
  progress_lock_ = fabric_.acquire_progress_lock();
  if (fabric_.is_closed()) fabric_.throw_failure();
}

void ProgressWaiter::run_unlocked(const std::function<void()>& callback) {
  progress_lock_.unlock();
  try {
    callback();
  } catch (const std::exception& error) {
    acquire_progress_lock();
    fail({.message = error.what()});
  }
  acquire_progress_lock();
}

// Runs failover if it is due. That polls the links, so the awaited data may have arrived, and the
// result is empty.
std::optional<Backoff> ProgressWaiter::choose_backoff(Time now, RankSet awaited) {
  if (!std::exchange(backing_off_, true)) backoff_start_ = now;
  if (!std::exchange(stalled_, true)) {
    stall_start_ = now;
    next_warning_ = timeout_ == Duration::max()
                        ? timeout_
                        : std::min(fabric_.get_options().peer_timeout, timeout_ / 2);
    failure_pending_ = false;
    report_request_id_ = 0;
    if (next_check_time_ == Time{}) {
      next_check_time_ = now + kPeerCheckInterval;
      next_failover_time_ = now + kFailoverDelay;
    }
  }
  caller_.notify_blocking();
  const Duration stall_time = now - stall_start_;
  if (now >= next_failover_time_) {
    fabric_.run_failover(awaited, std::clamp<Duration>(stall_time / 2, kFailoverDelay, 250ms));
    next_failover_time_ = fabric_.get_runtime().get_time() +
                          std::clamp(stall_time / 16, kMinFailoverInterval, kMaxFailoverInterval);
    return std::nullopt;
  }
  if (const Duration backoff_time = now - backoff_start_; backoff_time >= backoff_.yield_duration) {
    return Backoff{.sleep_time = std::clamp(backoff_time / backoff_.sleep_divisor,
                                            backoff_.min_sleep, backoff_.max_sleep)};
  }
  idle_polls_ = backoff_.spin_count + 1 - backoff_.polls_per_yield;
  return Backoff{.should_yield = true};
}

// Runs failover, yields or sleeps. Returns whether `check_peers` is due.
bool ProgressWaiter::back_off(RankSet awaited) {
  const Time now = fabric_.get_runtime().get_time();
  const std::optional<Backoff> backoff = choose_backoff(now, awaited);
  if (!backoff) return false;
  if (backoff->should_yield) {
    progress_lock_.unlock();
    if (fabric_.has_lock_waiters()) {
      fabric_.get_runtime().wait_for_events({}, kLockHandoffDelay);
    } else {
      fabric_.get_runtime().yield();
    }
  } else {
    std::array<pollfd, kMaxRanks * Channel::kMaxRails> events;
    const size_t count = fabric_.get_pollfds(events);
    progress_lock_.unlock();
    fabric_.get_runtime().wait_for_events({events.data(), count}, backoff->sleep_time);
  }
  const bool check_due = now >= next_check_time_;
  const bool interrupted = check_due && caller_.is_interrupted();
  acquire_progress_lock();
  if (interrupted) fail({.message = "interrupted while waiting, which ends the group"});
  return check_due;
}

void ProgressWaiter::check_peers(RankSet awaited, RankSet needed) {
  const Time now = fabric_.get_runtime().get_time();
  next_check_time_ = now + kPeerCheckInterval;
  std::optional<Failure> peer_failure;
  for_each_rank(needed, [&](int peer) {
    if (!peer_failure) peer_failure = fabric_.get_peer_failure(peer);
  });
  if (peer_failure || fabric_.has_failed()) {
    // A failure report can arrive before the last writes of a call that can still finish. So fail
    // only after a full kPeerCheckInterval without progress.
    if (std::exchange(failure_pending_, true)) fail(peer_failure.value_or(Failure{}));
    return;
  }
  if (awaited == 0 || now - stall_start_ < std::min(timeout_, next_warning_) || !poll_reports(now))
    return;
  const int peer = std::countr_zero(awaited);
  if (now - stall_start_ >= timeout_) {
    // Callers of torch.distributed recognize this error by the word "timeout" between spaces.
    fail({.kind = ErrorKind::kPeer,
          .message = concat("timed out after ", to_seconds(timeout_), " s (ALLRAIL_TIMEOUT). ",
                            describe_late_peers(awaited),
                            ". Check that rank's log, or raise the timeout if it is only slow. ",
                            fabric_.describe_rails(peer)),
          .peer = peer,
          .rail = fabric_.get_channel(peer).get_rails().front()->name});
  }
  fabric_.get_options().log_queue->push(
      concat(operation_, " (sequence ", sequence_, ") on rank ", fabric_.get_rank(), " has waited ",
             to_seconds(next_warning_), " s. ", describe_late_peers(awaited)),
      {"peer_late", peer});
  next_warning_ *= 2;
  report_request_id_ = 0;
}

// Requests the peers' reports if necessary, and returns whether they have arrived or are overdue.
// It does not block, since the call may still finish.
bool ProgressWaiter::poll_reports(Time now) {
  CallInspector* inspector = fabric_.get_inspector();
  if (inspector == nullptr) return true;
  if (report_request_id_ == 0) {
    report_request_id_ = inspector->request_reports();
    report_deadline_ = now + kReportTimeout;
  }
  return inspector->wait_for_reports(report_request_id_, {}) || now >= report_deadline_;
}

std::string ProgressWaiter::describe_late_peers(RankSet awaited) const {
  std::string text;
  for_each_rank(awaited, [&](int peer) {
    text += concat(text.empty() ? "Late: " : "; ", "rank ", peer, ", which has started ",
                   fabric_.get_peer_status(peer).sequence, " collectives");
  });
  const CallInspector* inspector = fabric_.get_inspector();
  return inspector != nullptr ? concat(text, ". ", inspector->describe_calls(report_request_id_))
                              : text;
}

}  // namespace allrail
