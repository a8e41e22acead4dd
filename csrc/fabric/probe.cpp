#include "fabric/probe.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <utility>

#include "base/assert.h"
#include "base/flag.h"

namespace allrail {
namespace {

// Partition layout, in byte offsets: four flags, the small payload, the large payload.
constexpr size_t kSmallFlag = 0;
constexpr size_t kLargeFlag = 8;
constexpr size_t kDoneFlag = 16;
constexpr size_t kPingDoneFlag = 24;
constexpr size_t kSmallOffset = 64;
constexpr size_t kLargeOffset = 128;
constexpr size_t kMaxPartitionSize = size_t{64} << 10;

constexpr Duration kPingDuration = 3ms;
constexpr size_t kMaxPings = 16;
constexpr Duration kLoadDuration = 30ms;
constexpr Duration kLoadRetryPeriod = 150ms;  // From the start of the first measurement.
constexpr size_t kMaxLoadWrites = 16;         // 1 MiB in flight saturates a 200 Gb/s link.

std::vector<std::byte> generate_pattern(uint64_t seed, size_t size) {
  std::vector<std::byte> bytes(size);
  std::mt19937_64 random(seed);
  for (size_t offset = 0; offset < size; offset += sizeof seed) {
    const uint64_t word = random();
    std::memcpy(&bytes[offset], &word, sizeof word);
  }
  return bytes;
}

class Probe {
 public:
  Probe(const ProbeTask& task, Runtime& runtime)
      : task_(&task),
        runtime_(&runtime),
        size_(task.get_partition_size()),
        base_(task.get_partition_offset()) {
    ALLRAIL_ASSERT(size_ > kLargeOffset && task.partition_index < task.partition_count);
    ALLRAIL_ASSERT(base_ + size_ <= std::min(task.recv_buffer.size, task.send_buffer.size));
    std::ranges::copy(generate_pattern(task.send_seed, size_), task.send_buffer.data() + base_);
    post(kSmallOffset, kLargeOffset - kSmallOffset, kSmallFlag);
    post(kLargeOffset, size_ - kLargeOffset, kLargeFlag);
  }

  const ProbeResult& get_result() const { return result_; }
  bool is_done() const { return result_.finished || !result_.error.empty(); }

  bool advance() {
    const LinkStatus status = task_->link->poll();
    completed_count_ += status.completed;
    check_arrivals();
    if (status.failed) {
      result_.error = task_->link->get_error();
    } else if (done_sent_) {
      result_.finished = completed_count_ == posted_count_ && is_flag_set(kDoneFlag) &&
                         result_.large_arrived && !task_->link->has_pending_bytes();
    } else if (completed_count_ >= kInitialWrites && result_.large_arrived) {
      measure_bandwidth(status.completed != 0);
    }
    return status.progressed;
  }

 private:
  static constexpr size_t kInitialWrites = 2;

  void post(size_t offset, size_t size, size_t flag_offset) {
    task_->link->post({task_->send_buffer.data() + base_ + offset, size, base_ + offset,
                       base_ + flag_offset, task_->send_seed, true});
    ++posted_count_;
  }

  bool is_flag_set(size_t flag_offset) const {
    return flag_equals(task_->recv_buffer.data() + base_ + flag_offset, task_->receive_seed);
  }

  void check_arrivals() {
    result_.small_arrived = is_flag_set(kSmallFlag);
    if (result_.large_arrived || !is_flag_set(kLargeFlag)) return;
    result_.small_arrived = result_.large_arrived = true;
    result_.intact = std::memcmp(task_->recv_buffer.data() + base_ + kSmallOffset,
                                 &generate_pattern(task_->receive_seed, size_)[kSmallOffset],
                                 size_ - kSmallOffset) == 0;
  }

  // Repeats the small write with one in flight, and records the minimum round-trip time.
  void measure_latency(Time now) {
    if (completed_count_ != posted_count_) return;
    if (ping_count_ == 0) {
      ping_start_time_ = now;
    } else if (const double elapsed = to_seconds(now - last_ping_time_);
               ping_count_ == 1 || elapsed < result_.round_trip_seconds) {
      result_.round_trip_seconds = elapsed;
    }
    ping_done_ = ping_count_ == kMaxPings || now - ping_start_time_ >= kPingDuration;
    ++ping_count_;
    last_ping_time_ = now;
    post(kSmallOffset, kLargeOffset - kSmallOffset, ping_done_ ? kPingDoneFlag : kSmallFlag);
    preload_write_count_ = posted_count_;
  }

  // Repeats the large write. The number in flight grows with each completion, so a slow link never
  // has seconds of data queued.
  void measure_bandwidth(bool has_completions) {
    const Time now = runtime_->get_time();
    if (now < start_time_ + task_->measure_delay.value_or(0s)) return;
    if (task_->measure_delay && !ping_done_) return measure_latency(now);
    if (posted_count_ == preload_write_count_) {
      // Both ends start together, so that the whole measurement is under bidirectional load.
      if (task_->measure_delay &&
          (completed_count_ != posted_count_ || !is_flag_set(kPingDoneFlag)))
        return;
      load_start_time_ = last_completion_time_ = now;
      max_completion_interval_ = {};
      retry_deadline_ = std::min(retry_deadline_, now + kLoadRetryPeriod);
    }
    if (has_completions) {
      max_completion_interval_ =
          std::max(max_completion_interval_, now - std::exchange(last_completion_time_, now));
    }
    const size_t load_write_count = completed_count_ - preload_write_count_;
    if (task_->measure_delay && now - load_start_time_ < kLoadDuration) {
      while (posted_count_ - completed_count_ < std::min(load_write_count + 2, kMaxLoadWrites)) {
        post(kLargeOffset, size_ - kLargeOffset, kLargeFlag);
      }
    } else if (completed_count_ == posted_count_) {
      if (load_write_count != 0) {
        const Duration elapsed = now - load_start_time_;
        result_.bytes_per_second =
            std::max(result_.bytes_per_second,
                     static_cast<double>(load_write_count * size_) / to_seconds(elapsed));
        // A stall, such as the preemption of either end, would make the rail appear slow.
        if (max_completion_interval_ > elapsed / 2 && now < retry_deadline_) {
          preload_write_count_ = posted_count_;
          return;
        }
      }
      post(0, 0, kDoneFlag);
      done_sent_ = true;
    }
  }

  const ProbeTask* task_;
  Runtime* runtime_;
  size_t size_;
  size_t base_;
  size_t posted_count_ = 0;
  size_t completed_count_ = 0;
  bool done_sent_ = false;
  Time start_time_ = runtime_->get_time();
  size_t preload_write_count_ = kInitialWrites;  // Writes posted before the bandwidth measurement.
  size_t ping_count_ = 0;
  bool ping_done_ = false;
  Time ping_start_time_;
  Time last_ping_time_;
  Time load_start_time_;
  Time last_completion_time_;
  Duration max_completion_interval_{};
  Time retry_deadline_ = Time::max();
  ProbeResult result_;
};

}  // namespace

size_t ProbeTask::get_partition_size() const {
  return std::min(kMaxPartitionSize, buffer_size / partition_count / kLargeOffset * kLargeOffset);
}

std::vector<ProbeResult> run_probes(std::span<const ProbeTask> tasks, Runtime& runtime) {
  std::vector<Probe> probes;
  probes.reserve(tasks.size());
  for (const ProbeTask& task : tasks) probes.emplace_back(task, runtime);
  Time last_progress_time = runtime.get_time();
  while (true) {
    const Duration idle_time = runtime.get_time() - last_progress_time;
    bool progressed = false;
    bool waiting = false;
    for (size_t i = 0; i < probes.size(); ++i) {
      if (probes[i].is_done()) continue;
      progressed |= probes[i].advance() || probes[i].is_done();
      waiting |= idle_time < tasks[i].timeout;
    }
    if (progressed) {
      last_progress_time = runtime.get_time();
    } else if (!waiting) {
      break;
    } else if (idle_time < 1ms) {
      runtime.yield();
    } else {
      runtime.wait_for_events({}, std::min<Duration>(idle_time / 8, 2ms));
    }
  }
  std::vector<ProbeResult> results;
  results.reserve(probes.size());
  for (const Probe& probe : probes) results.push_back(probe.get_result());
  return results;
}

}  // namespace allrail
