#pragma once

#include <algorithm>
#include <array>

#include "base/clock.h"
#include "base/copy.h"

namespace allrail {

// Copies data that another core reads and does not write to. Plain stores are faster if the two
// cores share a cache, and non-temporal ones if they do not. A scheduler or hypervisor can change
// that at any time, so both are timed.
class CrossCoreCopier {
 public:
  // Calls copy(mode), which copies `size` bytes.
  template <class Copy>
  void run_copy(size_t size, Copy copy) {
    if (size < kMinTimedBytes) return copy(CopyMode::kPlain);
    const bool is_trial = ++copy_count_ % kTrialInterval == 0;
    const bool is_plain_faster = seconds_per_byte_[0] <= kReaderPenalty * seconds_per_byte_[1];
    const size_t index = is_plain_faster != is_trial ? 0 : 1;
    const Time start_time = Clock::now();
    copy(kModes[index]);
    const double sample = to_seconds(Clock::now() - start_time) / static_cast<double>(size);
    // A copy may have been preempted, so a slow sample counts for little.
    double& estimate = seconds_per_byte_[index];
    estimate = estimate == 0 ? sample : (estimate + std::min(sample, 1.5 * estimate)) / 2;
  }

 private:
  static constexpr size_t kMinTimedBytes = size_t{8} << 10;
  static constexpr size_t kTrialInterval = 32;
  // Non-temporal stores also slow down the reader, which is not timed.
  static constexpr double kReaderPenalty = 1.5;
  static constexpr std::array kModes{CopyMode::kPlain, CopyMode::kCrossCore};

  std::array<double, kModes.size()> seconds_per_byte_{};
  size_t copy_count_ = 0;
};

}  // namespace allrail
