#pragma once

#include <cstddef>
#include <cstdint>

namespace allrail::bulk {

// Decides which chunks a reader requests as deltas. A delta is wasted where the target does not
// hold the previous revision, which shows only when it is applied. So the first request, and the
// first after a mismatch, is a probe that is sent alone, and failed probes back off exponentially.
class DeltaPolicy {
 public:
  enum class Choice : uint8_t { kWhole, kProbe, kDelta };

  // No further chunk may be requested until the probe's result is recorded.
  bool is_probing() const { return is_probing_; }

  Choice choose_request() {
    if (last_matched_) return Choice::kDelta;
    is_probing_ = whole_count_ == 0;
    if (is_probing_) return Choice::kProbe;
    --whole_count_;
    return Choice::kWhole;
  }

  void record_result(Choice choice, bool is_mismatch) {
    if (choice == Choice::kWhole) return;
    last_matched_ = !is_mismatch;
    if (choice != Choice::kProbe) return;
    is_probing_ = false;
    whole_count_ = is_mismatch ? backoff_count_ : 0;
    backoff_count_ = is_mismatch ? 2 * backoff_count_ + 1 : 0;
  }

 private:
  bool last_matched_ = false;
  bool is_probing_ = false;
  size_t whole_count_ = 0;  // Chunks to request whole before the next probe.
  size_t backoff_count_ = 0;
};

}  // namespace allrail::bulk
