#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/clock.h"

namespace allrail::simulation {

enum class Fault : uint8_t {
  // Faults of one direction of one rail, which last for some time.
  kDelayWrites,  // Writes arrive when the fault ends, even if their sender has closed the link.
  kLoseWrites,   // Writes are dropped, until a later write or a timer causes a retransmission.
  kLoseAcks,     // Writes are delivered, but their ACKs are dropped.
  kPortDown,     // The sender's link reports an error, and cannot be reconnected.
  kFalseAlarm,   // The sender's link reports an error, but goes on delivering.
  kLowRate,      // The rail runs at a tenth of its rate.
  // Faults of one control message. A delayed message is overtaken by later ones.
  kLoseMessage,
  kDelayMessage,
  kDuplicateMessage,
  // Faults of the scheduler.
  kFreezeRank,     // No thread of a rank runs.
  kPreemptThread,  // A thread is descheduled inside a link, where it may hold the progress lock.
  kNone,
};

constexpr std::array kFaultNames{"delay_writes", "lose_writes",   "lose_acks",
                                 "port_down",    "false_alarm",   "low_rate",
                                 "lose_message", "delay_message", "duplicate_message",
                                 "freeze_rank",  "preempt_thread"};
constexpr size_t kRailFaultCount = static_cast<size_t>(Fault::kLoseMessage);

// A defect that the simulation must detect, as in spec/failover.pml.
enum class Mutation : uint8_t {
  kNone,
  kNoFence,    // Link::fence does nothing, so a receiver responds without closing its end.
  kResendAll,  // Each fence response says that no write was delivered.
};

struct Statistics {
  // A fault counts once, when it first affects a write, an ACK, a poll, a message or a thread.
  void count_fault(Fault fault) { ++fault_counts[static_cast<size_t>(fault)]; }

  std::array<uint64_t, kFaultNames.size()> fault_counts{};
  uint64_t failover_count = 0;  // Each end of a rail counts its own.
  // Rail faults that fired while a rail of the group was being fenced.
  uint64_t second_failure_count = 0;
  uint64_t call_count = 0;
  uint64_t relayed_bytes = 0;
  Duration virtual_time{};
  uint64_t trace_hash = 0;
};

}  // namespace allrail::simulation
