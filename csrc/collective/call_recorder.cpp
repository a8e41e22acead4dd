#include "collective/call_recorder.h"

namespace allrail {
namespace {

// One call in 61 is sampled. A prime period does not alias with a model's layers.
constexpr int64_t kCallsBetweenSamples = 60;
// A kernel does not report its end, and it can be preempted between publishing its sequence and its
// awaited peers. The latest one counts as finished once it has not waited for this long.
constexpr Duration kGpuCompletionDelay = 1s;

// A few microseconds' worth of polls. A poll is a system call on TCP, and a yield if the host is
// oversubscribed.
uint64_t select_untimed_poll_count(Mesh& mesh) {
  if (mesh.get_fabric().get_options().oversubscribed) return 1;
  const TransportType transport = mesh.get_layout().transport;
  return transport == TransportType::kShm || transport == TransportType::kVerbs ? 64 : 4;
}

}  // namespace

std::string CallRecord::to_string() const {
  if (!has_arguments()) return get_operation_name(header.operation);
  std::string text = header.to_string();
  if (ndim != kUnknownNdim) {
    Shape shape;
    shape.ndim = std::min<size_t>(ndim, kMaxExtents);
    std::copy_n(extents.begin(), shape.ndim, shape.extents.begin());
    text += " of shape " + shape.to_string();
    if (ndim > kMaxExtents) text.insert(text.size() - 1, ", ...");
  }
  if (peer < 0) return text;
  return concat(text, header.operation == Operation::kSend ? " to rank " : " from rank ", peer);
}

CallRecorder::CallRecorder(Mesh& mesh)
    : fabric_(mesh.get_fabric()),
      uses_sampling_(mesh.get_layout().transport == TransportType::kShm),
      untimed_poll_count_(select_untimed_poll_count(mesh)) {}

void CallRecorder::start_timer() {
  set_start_time(get_time());
  is_sample_ = uses_sampling_;
}

void CallRecorder::exclude_from_sampling() {
  if (get_start_time() == Time{}) set_start_time(get_time());
  is_sample_ = false;
}

void CallRecorder::stop_timer() {
  const Duration latency = get_time() - get_start_time();
  const size_t bucket = add_latency(latency);
  set_start_time({});
  if (!std::exchange(is_sample_, false)) return;
  sample_bucket_ = bucket;
  sample_ns_ = static_cast<uint64_t>(latency / 1ns);
  calls_until_sample_ = kCallsBetweenSamples;
}

void CallRecorder::record_wait(RankSet missing_peers, bool is_first_step) {
  calls_.set_awaited_peers(call_index_, missing_peers);
  exclude_from_sampling();
  if (is_first_step && std::exchange(late_peers_, missing_peers) == 0) wait_start_ = get_time();
}

// Peers that arrive between the same two polls share the wait.
void CallRecorder::end_wait(Time now) {
  const auto share_ns = (now - wait_start_) / 1ns / std::popcount(late_peers_);
  for_each_rank(std::exchange(late_peers_, 0), [&](int peer) {
    straggler_wait_ns_[static_cast<size_t>(peer)].add(static_cast<uint64_t>(share_ns));
  });
}

size_t CallRecorder::add_latency(Duration latency) {
  const auto latency_ns = static_cast<uint64_t>(latency / 1ns);
  const size_t bucket = std::min<size_t>(
      static_cast<size_t>(std::bit_width((std::max<uint64_t>(latency_ns, 1) - 1) / 1000)),
      kBucketCount - 1);
  latency_counts_[bucket].add(1);
  latency_sum_ns_.add(latency_ns);
  return bucket;
}

void CallRecorder::observe_gpu_collective(Time now, uint64_t sequence, Operation operation,
                                          RankSet late_peers, bool is_first_step) {
  if (sequence < gpu_sequence_ || sequence == 0) return;
  if (sequence > gpu_sequence_) {
    end_gpu_collectives(sequence);
    call_index_ = calls_.push(
        {.operation = operation, .sequence_or_tag = static_cast<int64_t>(sequence)}, nullptr, 0);
    gpu_start_time_ = gpu_wait_time_ = now;
  }
  calls_.set_awaited_peers(call_index_, late_peers);
  if (gpu_start_time_ == Time{}) return;
  set_start_time(late_peers != 0 ? gpu_start_time_ : Time{});
  if (late_peers != 0 && is_first_step) {
    if (std::exchange(late_peers_, late_peers) == 0) wait_start_ = now;
  } else if (late_peers_ != 0) {
    end_wait(gpu_wait_time_);
  }
  if (late_peers != 0) {
    calls_.set_operation(call_index_, operation);  // It can become visible after the sequence.
    gpu_wait_time_ = now;
  } else if (now - gpu_wait_time_ >= kGpuCompletionDelay) {
    end_gpu_collective();
  }
}

void CallRecorder::end_gpu_collective() {
  if (late_peers_ != 0) end_wait(gpu_wait_time_);
  add_latency(gpu_wait_time_ - std::exchange(gpu_start_time_, {}));
  set_start_time({});
}

void CallRecorder::end_gpu_collectives(uint64_t sequence) {
  calls_.set_awaited_peers(call_index_, 0);
  if (gpu_start_time_ != Time{}) end_gpu_collective();
  // These started and finished between two iterations of the proxy.
  if (sequence > gpu_sequence_) latency_counts_[0].add(sequence - gpu_sequence_ - 1);
  gpu_sequence_ = sequence;
}

void CallRecorder::reset() {
  first_call_index_.set(calls_.get_count());
  first_launch_index_.set(launches_.get_count());
  gpu_sequence_ = fabric_.get_sequence().get();
  gpu_start_time_ = {};
  launch_sequence_.set(0);
  set_start_time({});
  late_peers_ = 0;
  calls_until_sample_ = 0;
  latency_sum_ns_.set(0);
  for (Counter& count : latency_counts_) count.set(0);
  for (Counter& wait_ns : straggler_wait_ns_) wait_ns.set(0);
}

std::vector<CallRecord> CallRecorder::read_calls() const {
  std::vector<CallRecord> calls = calls_.read_records(first_call_index_.get());
  if (has_captured_) return calls;
  const uint64_t last_sequence = fabric_.get_sequence().get();
  std::vector<CallRecord> launches = launches_.read_records(first_launch_index_.get());
  std::ranges::reverse(launches);  // A rejected launch has the same sequence as the next one.
  for (CallRecord& launch : launches) {
    if (last_sequence - launch.get_sequence() >= kCallCapacity) continue;  // Too old, or not begun.
    const auto call = std::ranges::find_if(calls, [&](const CallRecord& each) {
      return each.is_collective() && each.get_sequence() >= launch.get_sequence();
    });
    if (call == calls.end() || call->get_sequence() != launch.get_sequence()) {
      calls.insert(call, launch);  // It started and finished between two iterations of the proxy.
    } else if (!call->has_arguments() && call->header.operation != Operation::kBarrier) {
      launch.awaited_peers = call->awaited_peers;
      *call = launch;
    }
  }
  if (calls.size() >= kCallCapacity) calls.erase(calls.begin(), calls.end() - (kCallCapacity - 1));
  return calls;
}

CallRecorder::Statistics CallRecorder::read_statistics() const {
  const auto read_seconds = [](const Counter& nanoseconds) {
    return static_cast<double>(nanoseconds.get()) / 1e9;
  };
  Statistics statistics{{}, {}, read_seconds(latency_sum_ns_)};
  for (const Counter& wait_ns :
       std::span(straggler_wait_ns_).first(static_cast<size_t>(fabric_.size())))
    statistics.straggler_wait_seconds.push_back(read_seconds(wait_ns));
  std::ranges::transform(latency_counts_, statistics.latency_counts.begin(), &Counter::get);
  return statistics;
}

}  // namespace allrail
