#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "base/clock.h"

namespace allrail {

// The clock, the scheduler and the random source. The fabric reads the time and blocks only through
// this interface, so a simulation can run it deterministically in virtual time. Thread-safe.
//
// A simulation switches threads inside these methods. So the only mutex that a caller may hold,
// other than one that it passes in, is one that every thread acquires with `try_lock` or
// `acquire_lock`.
class Runtime {
 public:
  // The destructor joins the thread.
  class Thread {
   public:
    virtual ~Thread() = default;
  };

  // Never blocks or switches threads.
  virtual Time get_time() noexcept = 0;
  // Never blocks or switches threads.
  virtual uint64_t generate_seed() = 0;

  // Blocks until one of `events` is ready or `timeout` expires. May return earlier.
  virtual void wait_for_events(std::span<pollfd> events, Duration timeout) = 0;
  virtual void yield() = 0;
  virtual void acquire_lock(std::unique_lock<std::mutex>& lock) = 0;
  // Releases `lock` until `condition` is notified or `deadline` passes. May return earlier.
  virtual void wait_for_notification(std::condition_variable& condition,
                                     std::unique_lock<std::mutex>& lock, Time deadline) = 0;
  // Never blocks or switches threads.
  virtual void notify_all(std::condition_variable& condition) = 0;
  // The new thread receives no signals.
  virtual std::unique_ptr<Thread> start_thread(const char* name, std::function<void()> body) = 0;

  template <class Predicate>
  void wait_until(std::condition_variable& condition, std::unique_lock<std::mutex>& lock,
                  Time deadline, Predicate predicate) {
    while (!predicate() && get_time() < deadline) wait_for_notification(condition, lock, deadline);
  }

 protected:
  // Trivial, so that threads can still use the system's runtime while the process exits.
  ~Runtime() = default;
};

Runtime& get_system_runtime();

}  // namespace allrail
