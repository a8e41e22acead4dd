#pragma once

#include <string>

#include "base/clock.h"
#include "control/control_message.h"

namespace allrail {

// Finds out which call each rank is in, for warnings and errors. The layer that defines the calls
// implements it. Thread-safe.
class CallInspector {
 public:
  // Asks every peer for its latest calls. Returns the id of the request.
  virtual uint64_t request_reports() = 0;
  // Waits until every live peer has responded to `request_id`, for at most `timeout`. Returns
  // whether they have.
  virtual bool wait_for_reports(uint64_t request_id, Duration timeout) = 0;
  // Returns sentences with each rank's pending call and the first call at which the ranks differ.
  virtual std::string describe_calls(uint64_t request_id) const = 0;
  // Called by the progress thread with each kReportRequest and kReportResponse.
  virtual void handle_message(int sender, ControlMessage message) = 0;

 protected:
  ~CallInspector() = default;
};

}  // namespace allrail
