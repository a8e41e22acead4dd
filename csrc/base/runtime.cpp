#include "base/runtime.h"

#include <sched.h>

#include <thread>

#include "base/random.h"
#include "base/thread.h"

namespace allrail {
namespace {

class SystemThread final : public Runtime::Thread {
 public:
  SystemThread(const char* name, std::function<void()> body)
      : thread_([name, run_body = std::move(body)] {
          init_background_thread(name);
          run_body();
        }) {}

 private:
  std::jthread thread_;
};

class SystemRuntime final : public Runtime {
 public:
  Time get_time() noexcept override { return Clock::now(); }
  uint64_t generate_seed() override { return generate_random<uint64_t>(); }
  void wait_for_events(std::span<pollfd> events, Duration timeout) override {
    allrail::wait_for_events(events, timeout);
  }
  void yield() override { ::sched_yield(); }
  void acquire_lock(std::unique_lock<std::mutex>& lock) override { lock.lock(); }
  void wait_for_notification(std::condition_variable& condition, std::unique_lock<std::mutex>& lock,
                             Time deadline) override {
    if (deadline == Time::max()) return condition.wait(lock);
    condition.wait_until(lock, deadline);
  }
  void notify_all(std::condition_variable& condition) override { condition.notify_all(); }
  std::unique_ptr<Thread> start_thread(const char* name, std::function<void()> body) override {
    return std::make_unique<SystemThread>(name, std::move(body));
  }
};

}  // namespace

Runtime& get_system_runtime() {
  static SystemRuntime runtime;
  return runtime;
}

}  // namespace allrail
