#pragma once

#include <condition_variable>

#include "collective/call_recorder.h"
#include "fabric/call_inspector.h"

namespace allrail {

// Exchanges reports on the ranks' calls and rails over the control plane, on request. The progress
// thread responds, so a rank responds whatever its other threads are doing. Thread-safe.
class RankReports final : public CallInspector {
 public:
  // Must outlive the fabric's `close`.
  RankReports(Fabric& fabric, const CallRecorder& recorder);

  uint64_t request_reports() override;
  bool wait_for_reports(uint64_t request_id, Duration timeout) override;
  std::string describe_calls(uint64_t request_id) const override;
  void handle_message(int sender, ControlMessage message) override;

  // Requests the reports, and returns them in the JSON that allrail/status/client.py decodes.
  std::string gather_status();

 private:
  struct Report {
    uint64_t request_id = 0;  // Zero if the rank has not responded.
    uint64_t sequence = 0;
    std::vector<CallRecord> calls{};
    std::string state_json{};
  };

  Report make_local_report(uint64_t request_id) const;
  std::string format_local_state() const;
  // Indexed by rank.
  std::vector<Report> collect_reports(uint64_t request_id) const;
  static std::string describe_pending_calls(const Report& report);
  // Empty if all ranks that responded have made the same collectives.
  static std::string describe_first_difference(const std::vector<Report>& reports);

  Fabric& fabric_;
  const CallRecorder& recorder_;
  std::atomic<uint64_t> last_request_id_ = 0;
  // By rank. A request arrives once on each control path. Used only by the progress thread.
  std::vector<uint64_t> answered_request_ids_;
  mutable std::mutex mutex_;
  std::condition_variable report_arrived_;
  std::vector<Report> peer_reports_;
};

}  // namespace allrail
