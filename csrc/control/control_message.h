#pragma once

#include <cstdint>
#include <string>

namespace allrail {

// A message on the control path. Messages can be lost, duplicated or arbitrarily delayed, so each
// identifies its subject, and a sender repeats a request until it gets the response.
struct ControlMessage {
  static constexpr uint8_t kAllRanks = 255;
  static constexpr size_t kMaxPayload = 60'000;

  // Wire format.
  enum class Type : uint8_t {
    // id: the last collective started. payload: the router's link state report.
    kHeartbeat = 1,
    kClose,  // id: the last collective started.
    // rail: the ErrorKind. stage: the faulty rank plus one. payload: operation, NUL, message.
    kFailure,
    kPollRequest,   // Requests that the receiver poll its links and then respond.
    kPollResponse,  // id: that of the kPollRequest.
    // The receiver must close its end of link generation `id` and report which of the writes in
    // `payload` were delivered.
    kFenceRequest,
    kFenceResponse,  // payload: one byte per write, non-zero if it was delivered.
    kReconnect,      // payload: the sender's data for `stage` of reconnect attempt `id`.
    // Requests a response once all of the receiver's relayed writes are acknowledged.
    kDrainRequest,
    kDrainResponse,
    // payload: a regroup message. It replaces the previous one with the same `stage`.
    kRegroup,
    kReportRequest,   // Requests the receiver's latest calls and the state of its rails.
    kReportResponse,  // id: that of the kReportRequest.
    kSubgroup,        // payload: a message of a subgroup's start-up, which Python handles.
  };

  Type type;
  uint8_t rail = 0;
  uint8_t stage = 0;
  uint64_t id = 0;
  std::string payload{};
  // Used only with flooding: the source rank, the destination rank and the source's message
  // counter.
  uint8_t origin = 0;
  uint8_t receiver = kAllRanks;
  uint64_t serial = 0;
};

}  // namespace allrail
