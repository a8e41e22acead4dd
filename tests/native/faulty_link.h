// A Link decorator that injects network faults.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <utility>

#include "link/link.h"

namespace allrail {

enum class Fault : uint8_t {
  kNone,
  kDelayWrites,       // Outgoing writes are queued, and delivered when the fault is cleared.
  kDelayCompletions,  // Writes are delivered, but their completions are withheld.
  kStallPolling,      // Nothing is received or acknowledged until the fault is cleared.
  kError,
};

// Controls one endpoint of one rail, across reconnections. Any thread may set `fault`.
struct FaultInjector {
  std::atomic<Fault> fault = Fault::kNone;
  std::atomic<size_t> trigger_count = 0;  // Writes, completions and polls that a fault affected.
};

class FaultyLink final : public Link {
 public:
  FaultyLink(std::unique_ptr<Link> inner, std::shared_ptr<FaultInjector> injector)
      : inner_(std::move(inner)), injector_(std::move(injector)) {}

  void post(const Write& write) noexcept override {
    if (delayed_writes_.empty() && !trigger_if_active(Fault::kDelayWrites))
      return inner_->post(write);
    delayed_writes_.push_back(write);
  }

  LinkStatus poll() noexcept override {
    if (trigger_if_active(Fault::kError)) return {.failed = true};
    if (trigger_if_active(Fault::kStallPolling)) return {};
    for (; !delayed_writes_.empty() && !trigger_if_active(Fault::kDelayWrites);
         delayed_writes_.pop_front())
      inner_->post(delayed_writes_.front());
    LinkStatus status = inner_->poll();
    delayed_completions_ += status.completed;
    status.completed = delayed_completions_ != 0 && trigger_if_active(Fault::kDelayCompletions)
                           ? 0
                           : std::exchange(delayed_completions_, 0);
    return status;
  }

  void fence() noexcept override { inner_->fence(); }
  bool has_pending_bytes() const noexcept override {
    return !delayed_writes_.empty() || inner_->has_pending_bytes();
  }
  bool enable_zero_copy(PostedReceives& posted_receives) noexcept override {
    return inner_->enable_zero_copy(posted_receives);
  }
  std::string get_error() const override { return "injected"; }

 private:
  bool trigger_if_active(Fault fault) {
    const bool is_active = injector_->fault == fault;
    if (is_active) ++injector_->trigger_count;
    return is_active;
  }

  std::unique_ptr<Link> inner_;
  std::shared_ptr<FaultInjector> injector_;
  std::deque<Write> delayed_writes_;
  uint32_t delayed_completions_ = 0;
};

}  // namespace allrail
