// Feeds the recorder the proxy's observations of a GPU, at chosen times.
#include <numeric>

#include "threaded_group.h"

namespace allrail {
namespace {

class GpuCallRecording : public testing::Test {
 protected:
  static constexpr RankSet kPeer = 2;

  void observe(Duration offset, uint64_t sequence, RankSet late_peers) {
    get_recorder().observe_gpu_collective(Time{1s} + offset, sequence, Operation::kAllReduce,
                                          late_peers, true);
  }
  CallRecorder& get_recorder() { return group_[0].get_recorder(); }
  CallRecorder::Statistics read_statistics() { return get_recorder().read_statistics(); }
  uint64_t count_calls() {
    const auto counts = read_statistics().latency_counts;
    return std::reduce(counts.begin(), counts.end());
  }

 private:
  ThreadedGroup group_{2, 0};
};

TEST_F(GpuCallRecording, MeasuresAWaitThatStartsAfterAPreemption) {
  observe(0ms, 1, 0);
  observe(50ms, 1, 0);
  observe(60ms, 1, kPeer);
  observe(360ms, 1, kPeer);
  observe(362ms, 2, 0);
  EXPECT_DOUBLE_EQ(read_statistics().straggler_wait_seconds[1], 0.3);
  EXPECT_DOUBLE_EQ(read_statistics().latency_sum_seconds, 0.36);
  EXPECT_EQ(count_calls(), 1U);
}

// A polled all-reduce that falls back to the step protocol waits twice.
TEST_F(GpuCallRecording, AddsTheWaitsOfOneCall) {
  for (const Duration start : {0ms, 200ms}) {
    observe(start, 1, kPeer);
    observe(start + 100ms, 1, kPeer);
    EXPECT_NE(get_recorder().get_start_time(), Time{});
    observe(start + 102ms, 1, 0);
    EXPECT_EQ(get_recorder().get_start_time(), Time{});
  }
  EXPECT_DOUBLE_EQ(read_statistics().straggler_wait_seconds[1], 0.2);
}

TEST_F(GpuCallRecording, CountsTheLastCallOnceWhenTheGpuIsIdle) {
  observe(0s, 3, 0);
  EXPECT_EQ(count_calls(), 2U);
  for (const Duration offset : {1s, 2s}) {
    observe(offset, 3, 0);
    EXPECT_EQ(count_calls(), 3U);
  }
}

}  // namespace
}  // namespace allrail
