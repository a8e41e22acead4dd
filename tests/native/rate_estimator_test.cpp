#include "fabric/rate_estimator.h"

#include "support.h"

namespace allrail {
namespace {

constexpr size_t kChunkSize = size_t{256} << 10;

// Completes `count` chunks, one per `period`.
void complete_chunks(RateEstimator& estimator, Time& now, int count, Duration period,
                     bool timing_valid = true) {
  for (int i = 0; i < count; ++i) {
    estimator.record_post(kChunkSize, now);
    estimator.record_completion(kChunkSize, now += period, timing_valid);
  }
}

TEST(RateEstimator, TracksSlowdownAndRecovery) {
  RateEstimator estimator(kChunkSize / 100e-6);
  Time now;
  complete_chunks(estimator, now, 800, 1ms);
  EXPECT_NEAR(estimator.estimate_finish_seconds(kChunkSize), 1e-3, 1e-5);
  complete_chunks(estimator, now, 1200, 100us);
  EXPECT_NEAR(estimator.estimate_finish_seconds(kChunkSize), 1e-4, 1e-6);
}

// Each rank sends 70% on a different rail, so ACKs on both rails wait for 7 MB of data.
TEST(RateEstimator, EqualRailsMeasureEqualUnderOppositeImbalances) {
  std::array estimators{RateEstimator(2e9), RateEstimator(5e8)};
  EXPECT_FALSE(estimators[0].has_equal_rate(estimators[1]));
  Time now;
  for (int round = 0; round < 200; ++round, now += 7ms) {
    for (size_t rail = 0; rail < 2; ++rail) {
      const size_t size = rail == 0 ? 7'000'000 : 3'000'000;
      estimators[rail].record_post(size, now);
      estimators[rail].record_in_band_bytes(10'000'000 - size);
      estimators[rail].record_completion(size, now + 7ms, true);
    }
  }
  for (const RateEstimator& estimator : estimators)
    EXPECT_NEAR(estimator.get_bytes_per_second(), 1e9, 1e7);
  EXPECT_TRUE(estimators[0].has_equal_rate(estimators[1]));
}

TEST(RateEstimator, SmallWritesBehindLargeOnesKeepTheRate) {
  RateEstimator estimator(1e9);
  Time now;
  for (int round = 0; round < 2000; ++round) {
    estimator.record_in_band_bytes(50'000'000);  // While idle, so it delays nothing.
    estimator.record_post(4096, now);
    estimator.record_in_band_bytes(4'000'000);
    estimator.record_completion(4096, now += 4ms, true);
  }
  EXPECT_NEAR(estimator.get_bytes_per_second(), 1e9, 1e7);
}

TEST(RateEstimator, IgnoresLatePeerAndUnpolledIntervals) {
  RateEstimator estimator(kChunkSize / 100e-6);
  Time now;
  complete_chunks(estimator, now, 100, 1s, false);
  complete_chunks(estimator, now, 1, 60s);
  EXPECT_LT(estimator.estimate_finish_seconds(kChunkSize), 150e-6);
}

TEST(RateEstimator, SkippedRailIsEventuallyRetried) {
  RateEstimator slow_estimator(1e7);
  for (int i = 0; i < 4000; ++i) slow_estimator.record_skip();
  EXPECT_LT(slow_estimator.estimate_finish_seconds(kChunkSize),
            RateEstimator(1e10).estimate_finish_seconds(kChunkSize));
}

}  // namespace
}  // namespace allrail
