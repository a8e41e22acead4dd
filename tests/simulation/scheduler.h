// Runs threads as fibers of one OS thread, in virtual time, in an order that depends only on a
// seed. Code takes no time between two blocking calls.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/runtime.h"
#include "faults.h"
#include "random.h"

namespace allrail::simulation {

class Process;

// The thread that constructs it becomes the first fiber, which belongs to no Process.
class Scheduler {
 public:
  Scheduler(uint64_t seed, Statistics& statistics);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  Time get_time() const { return now_; }
  Duration get_elapsed_time() const { return now_ - kStartTime; }
  Random& get_random() { return random_; }
  Statistics& get_statistics() { return statistics_; }
  void add_to_trace(uint64_t value) {
    statistics_.trace_hash = Random(statistics_.trace_hash ^ value).draw_word();
  }
  // `observer` is called whenever a fiber blocks. It must not affect the simulation.
  void set_observer(std::function<void()> observer) { observer_ = std::move(observer); }
  // Reports a violated property, and exits with status 1.
  [[noreturn]] void fail(const std::string& message) const;

  // `callback` must not block.
  void schedule(Time time, std::function<void()> callback);
  // Blocks the current fiber until `wake(key)` or `deadline`, plus a random scheduling latency.
  void block(const void* key, Time deadline);
  void wake(const void* key);
  void sleep_for(Duration duration) { block(nullptr, now_ + duration); }
  std::unique_ptr<Runtime::Thread> start_fiber(Process& process, std::function<void()> body);

 private:
  struct Fiber;
  class FiberThread;

  struct Event {
    Time time;
    uint64_t id;
    Fiber* fiber;  // The fiber to resume, or null.
    std::function<void()> callback;
  };

  // Not zero, since a default Time means long ago.
  static constexpr Time kStartTime{1h};

  static void run_current_fiber();
  void push_event(Time time, Fiber* fiber, std::function<void()> callback);
  void schedule_resume(Fiber& fiber, Time time);
  Fiber& run_until_resume();

  Statistics& statistics_;
  Random random_;
  Time now_ = kStartTime;
  uint64_t last_event_id_ = 0;
  std::vector<Event> events_;  // A heap, earliest first.
  std::vector<std::unique_ptr<Fiber>> fibers_;
  Fiber* current_;
  std::function<void()> observer_;
};

// The threads of one rank.
class Process final : public Runtime {
 public:
  explicit Process(Scheduler& scheduler) : scheduler_(scheduler) {}

  // No thread runs for `duration`. A NIC still delivers and acknowledges writes.
  void freeze(Duration duration);
  // Returns when a thread that is ready now may run.
  Time get_resume_time();
  // Ends the waits of threads that are polling for a flag or a completion.
  void notify_pollers() { scheduler_.wake(this); }

  Time get_time() noexcept override { return scheduler_.get_time(); }
  uint64_t generate_seed() override { return scheduler_.get_random().draw_word(); }
  void wait_for_events(std::span<pollfd> events, Duration timeout) override;
  void yield() override;
  void acquire_lock(std::unique_lock<std::mutex>& lock) override;
  void wait_for_notification(std::condition_variable& condition, std::unique_lock<std::mutex>& lock,
                             Time deadline) override;
  void notify_all(std::condition_variable& condition) override { scheduler_.wake(&condition); }
  std::unique_ptr<Thread> start_thread(const char* /*name*/, std::function<void()> body) override {
    return scheduler_.start_fiber(*this, std::move(body));
  }

 private:
  Scheduler& scheduler_;
  Time frozen_until_;
  bool has_freeze_fired_ = false;
};

}  // namespace allrail::simulation
