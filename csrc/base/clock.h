#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <span>

namespace allrail {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

inline double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline Duration to_duration(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

// Blocks until one of `events` is ready, a signal arrives or `timeout` expires.
inline void wait_for_events(std::span<pollfd> events, Duration timeout) {
  const auto timeout_ns = std::max(timeout, Duration::zero()) / 1ns;
  const timespec timeout_spec{timeout_ns / 1'000'000'000, timeout_ns % 1'000'000'000};
  ::ppoll(events.data(), events.size(), &timeout_spec, nullptr);
}

}  // namespace allrail
