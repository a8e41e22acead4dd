// Measures a link of known rate in virtual time.
#include "fabric/probe.h"

#include <gtest/gtest.h>

#include <deque>

#include "link/shm/shm_link.h"
#include "support.h"

namespace allrail {
namespace {

class VirtualClock final : public Runtime {
 public:
  Time get_time() noexcept override { return now; }
  uint64_t generate_seed() override { return 0; }
  void wait_for_events(std::span<pollfd> /*events*/, Duration timeout) override { now += timeout; }
  void yield() override { now += 1us; }
  void acquire_lock(std::unique_lock<std::mutex>& lock) override { lock.lock(); }
  void wait_for_notification(std::condition_variable& /*condition*/,
                             std::unique_lock<std::mutex>& /*lock*/, Time deadline) override {
    now = deadline;
  }
  void notify_all(std::condition_variable& /*condition*/) override {}
  std::unique_ptr<Thread> start_thread(const char* /*name*/,
                                       std::function<void()> /*body*/) override {
    return nullptr;
  }

  Time now;
};

// Its own peer. Completes writes at `bytes_per_second`, and reports none during a stall.
class RateLimitedLoopback final : public Link {
 public:
  RateLimitedLoopback(const MemorySpan& recv_buffer, VirtualClock& clock, double bytes_per_second)
      : link_(recv_buffer), clock_(&clock), bytes_per_second_(bytes_per_second) {}

  void post(const Write& write) noexcept override {
    link_.post(write);
    const std::chrono::duration<double> seconds{static_cast<double>(write.size) /
                                                bytes_per_second_};
    idle_time_ = std::max(idle_time_, clock_->now) + std::chrono::ceil<Duration>(seconds);
    completion_times_.push_back(idle_time_);
  }
  LinkStatus poll() noexcept override {
    if (clock_->now >= stall_start && stall_duration != 0s) {
      stall_end_ = clock_->now + std::exchange(stall_duration, 0s);
      if (is_stall_local) clock_->now = stall_end_;
    }
    LinkStatus status;
    while (!completion_times_.empty() &&
           clock_->now >= std::max(completion_times_.front(), stall_end_)) {
      completion_times_.pop_front();
      ++status.completed;
      status.progressed = true;
    }
    return status;
  }

  Time stall_start;
  Duration stall_duration{};  // Zero once the stall has started.
  bool is_stall_local = false;

 private:
  ShmLink link_;
  VirtualClock* clock_;
  double bytes_per_second_;
  std::deque<Time> completion_times_;
  Time idle_time_;
  Time stall_end_;
};

class ProbeRate : public testing::Test {
 protected:
  double measure_rate(Link& link) {
    const ProbeTask task{.link = &link,
                         .recv_buffer = recv_buffer,
                         .send_buffer = allocate_span(recv_buffer.size),
                         .send_seed = 7,
                         .receive_seed = 7,
                         .timeout = 1s,
                         .measure_delay = 0s};
    const ProbeResult result = run_probes({&task, 1}, clock)[0];
    EXPECT_TRUE(result.intact && result.finished);
    return result.bytes_per_second;
  }

  VirtualClock clock;
  MemorySpan recv_buffer = allocate_span(size_t{64} << 10);
};

TEST_F(ProbeRate, IsNotReducedByAStallOfEitherEnd) {
  for (const bool is_local : {false, true}) {
    for (const Duration start : {200us, 3000us, 25000us}) {
      RateLimitedLoopback link(recv_buffer, clock, 1e9);
      link.stall_start = clock.now + start;
      link.stall_duration = 60ms;
      link.is_stall_local = is_local;
      EXPECT_NEAR(measure_rate(link), 1e9, 0.02e9);
      EXPECT_EQ(link.stall_duration, 0s);
    }
  }
}

TEST_F(ProbeRate, IsMeasuredOnceWithoutAStall) {
  RateLimitedLoopback link(recv_buffer, clock, 1e9);
  EXPECT_NEAR(measure_rate(link), 1e9, 0.02e9);
  EXPECT_LT(clock.now, Time{35ms});
}

TEST_F(ProbeRate, IsMeasuredOnceOnASlowLink) {
  RateLimitedLoopback link(recv_buffer, clock, 0.5e6);
  EXPECT_NEAR(measure_rate(link), 0.5e6, 0.01e6);
  EXPECT_LT(clock.now, Time{410ms});  // Three large writes.
}

}  // namespace
}  // namespace allrail
