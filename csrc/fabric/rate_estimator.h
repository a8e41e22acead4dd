#pragma once

#include <algorithm>
#include <cstddef>

#include "base/clock.h"

namespace allrail {

// Estimates one rail's bandwidth from write completions, and tracks its backlog.
//
// On TCP a completion also waits behind the peer's data on that rail. If two ranks overload
// different rails, each would then measure its idler rail as slow, and the imbalance would persist.
// So the estimate counts the bytes of the busier direction.
class RateEstimator {
 public:
  explicit RateEstimator(double bytes_per_second)
      : seconds_per_byte_(1 / (bytes_per_second > 0 ? bytes_per_second : kDefaultRate)),
        smoothing_bytes_(std::min(kMaxSmoothingBytes, kSmoothingSeconds / seconds_per_byte_)) {}

  double get_bytes_per_second() const { return get_load_factor() / seconds_per_byte_; }
  void set_bytes_per_second(double rate) { seconds_per_byte_ = get_load_factor() / rate; }
  // Whether the two estimates differ by no more than their noise.
  bool has_equal_rate(const RateEstimator& other) const {
    const auto [min, max] = std::minmax({get_bytes_per_second(), other.get_bytes_per_second()});
    return min >= max * kMinEqualRateRatio;
  }
  size_t get_backlog_bytes() const { return backlog_bytes_; }
  double estimate_finish_seconds(size_t extra_bytes) const {
    return static_cast<double>(backlog_bytes_ + extra_bytes) / get_bytes_per_second();
  }

  void record_post(size_t bytes, Time now) {
    if (backlog_bytes_ == 0) start_sample(now);
    backlog_bytes_ += bytes;
    skip_count_ = 0;
  }

  // See LinkStatus::in_band_bytes.
  void record_in_band_bytes(size_t bytes) { in_band_bytes_ += bytes; }

  // `timing_valid` is false if no thread was polling, so that the completion time is unknown.
  void record_completion(size_t bytes, Time now, bool timing_valid) {
    backlog_bytes_ -= bytes;
    if (timing_valid) {
      const auto size = static_cast<double>(bytes);
      const double weight = size / (size + smoothing_bytes_);
      // A late peer is indistinguishable from a slow rail, so each sample is clamped.
      const double sample =
          std::min(to_seconds(now - busy_since_) / size, kMaxSampleRatio * seconds_per_byte_);
      const double in_band_sample =
          std::min(static_cast<double>(in_band_bytes_) / size, kMaxSampleRatio * get_load_factor());
      seconds_per_byte_ += (sample - seconds_per_byte_) * weight;
      in_band_ratio_ += (in_band_sample - in_band_ratio_) * weight;
    }
    start_sample(now);
  }

  // An unused rail yields no samples. After kSkipThreshold skips, each further skip raises its
  // estimated rate slightly, until the rail is selected again.
  void record_skip() {
    if (backlog_bytes_ == 0 && ++skip_count_ > kSkipThreshold) seconds_per_byte_ *= 0.998;
  }

 private:
  // The bytes of the busier direction for each byte sent.
  double get_load_factor() const { return std::max(in_band_ratio_, 1.0); }
  void start_sample(Time now) {
    busy_since_ = now;
    in_band_bytes_ = 0;
  }

  static constexpr double kMinEqualRateRatio = 0.8;
  static constexpr double kMaxSampleRatio = 16;
  static constexpr size_t kSkipThreshold = 64;
  static constexpr double kDefaultRate = 1e9;
  // The estimate averages over this time at the initial rate, or this many bytes if that is less.
  static constexpr double kSmoothingSeconds = 0.25;
  static constexpr double kMaxSmoothingBytes = 32 << 20;

  double seconds_per_byte_;   // For each byte sent.
  double in_band_ratio_ = 1;  // In-band bytes received for each byte sent.
  double smoothing_bytes_;
  size_t backlog_bytes_ = 0;
  size_t skip_count_ = 0;
  size_t in_band_bytes_ = 0;  // Since `busy_since_`.
  Time busy_since_;
};

}  // namespace allrail
