#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/runtime.h"
#include "fabric/rail.h"

namespace allrail {

// All rails to one peer. Any rail can carry any write, so writes may be delivered in any order.
// Requires the progress lock.
class Channel {
 public:
  static constexpr size_t kMaxRails = 8;
  static constexpr size_t kMaxStandby = 4;
  // Maximum number of writes that the upper protocols may have posted without knowing that they
  // were delivered.
  static constexpr size_t kMaxPending = 128;
  // Ends a loop that polls until idle, if the peer sends as fast as this rank receives.
  static constexpr int kMaxPollRounds = 64;

  // `ping_flag_offset` is the offset of a flag that pings write and nothing reads. Writes that are
  // not striped use one primary rail. Among rails of equal rate, `spread_index` selects it.
  Channel(Runtime& runtime, std::vector<RailSpec> rails, size_t ping_flag_offset,
          size_t spread_index = 0);

  // Values posted to one flag must increase, and each must be delivered before the next is posted.
  void post(WriteRequest request) noexcept;
  // Polling an idle standby rail costs a system call, so it is skipped unless `include_standby` is
  // set. Returns whether there was progress.
  bool poll(bool include_standby = false) noexcept;
  // Polls every rail until there is no progress, at most kMaxPollRounds times.
  void poll_until_idle() noexcept;
  // Whether more polling is needed to send queued data or to complete a zero-copy write.
  bool has_pending_bytes() const noexcept { return has_zero_copy_writes() || !has_sent_all(); }
  // Whether a write waits for a rail to come up, or for space on one.
  bool has_queued_writes() const noexcept { return !pending_.empty(); }
  // Whether every posted write is acknowledged.
  bool is_fully_acked() const noexcept { return unacked_count_ == 0; }
  // Assigns striped writes round-robin regardless of rate, so that the start-up self-test covers
  // every rail.
  void set_round_robin(bool enabled) { round_robin_ = enabled; }
  bool is_round_robin() const { return round_robin_; }

  // A zero-copy write must be striped or followed by a signaled write. Otherwise its completion,
  // which releases the source buffer, may be delayed.
  bool supports_zero_copy() const { return supports_zero_copy_; }
  bool has_zero_copy_writes() const { return zero_copy_count_ != 0; }
  // Whether every posted write is sent. Until a failover, no link then reads a source again.
  bool has_sent_all() const noexcept;
  // A relayed rail keeps its own references to the sources.
  bool can_move_sources() const { return supports_zero_copy_ && !rails_.back()->relayed; }
  // Makes the zero-copy writes resend `copy`, which is in the arena, instead of `tail`. Requires
  // can_move_sources() and has_sent_all().
  void move_sources(const std::byte* tail, const std::byte* copy) noexcept;
  PostedReceives& get_posted_receives() { return posted_receives_; }
  const MemorySpan& get_peer_recv_buffer() const { return peer_recv_buffer_; }
  // Counts bytes that were written directly to shared memory, without a post.
  void add_sent_bytes(size_t bytes) { rails_[0]->bytes_sent.add(bytes); }
  const std::vector<std::unique_ptr<Rail>>& get_rails() const { return rails_; }
  std::span<Rail* const> get_active_rails() const { return active_rails_; }
  // Whether a rail is up that is neither standby nor relayed.
  bool has_direct_rail() const { return has_direct_rail_; }
  // When the last active rail went down, or Time::max() while one is up. Thread-safe.
  Time get_outage_start() const { return outage_start_; }
  // Sets whether the relayed rail has a route to the peer.
  void set_routed(bool routed);

  // Failover operations, called by Recovery.
  // `write` gives the ping's payload, if any. Does nothing if the rail's in-flight queue is full,
  // in which case its last entry is a ping.
  void post_ping(Rail& rail, Write write = {}) noexcept;
  // Shifts traffic away from `degraded_rail`, or back to it if `bytes_per_second` is 0.
  void set_degraded_rate(Rail& degraded_rail, double bytes_per_second);
  void close_rail(Rail& rail);
  // `delivered` has one byte per in-flight write, non-zero if the peer received it. The other
  // writes are resent. Both ends of the rail must be closed.
  void resend_undelivered(Rail& rail, std::string_view delivered);
  void open_rail(Rail& rail, std::unique_ptr<Link> link);
  // Stops all posting and polling, so that no link accesses zero-copy buffers any more.
  void halt() { halted_ = true; }
  bool is_halted() const { return halted_; }
  // Halts the channel, destroys every link and discards undelivered writes.
  void release_links();

 private:
  using PendingQueue = Queue<WriteRequest, kMaxPending>;

  PendingQueue& get_pending_queue(const WriteRequest& request) {
    return request.is_relay_hop ? pending_hops_ : pending_;
  }
  bool try_dispatch(WriteRequest request) noexcept;
  Rail* choose_rail(size_t size) noexcept;
  bool poll(Rail& rail, Time now, bool timing_valid) noexcept;
  WriteRequest pop_in_flight(Rail& rail) noexcept;
  void retire_request(const WriteRequest& request) noexcept;
  void update_active_rails();
  Rail* choose_primary_rail() const;

  Runtime& runtime_;
  std::vector<std::unique_ptr<Rail>> rails_;
  std::vector<Rail*> active_rails_;
  Rail* primary_rail_ = nullptr;  // Null if no rail is active.
  MemorySpan peer_recv_buffer_;
  bool supports_zero_copy_ = true;
  bool halted_ = false;
  bool has_direct_rail_ = false;
  bool routed_ = false;
  std::atomic<Time> outage_start_ = Time::max();
  bool round_robin_ = false;
  size_t ping_flag_offset_;
  size_t spread_index_;
  size_t unacked_count_ = 0;
  size_t zero_copy_count_ = 0;
  size_t striped_in_flight_ = 0;
  size_t round_robin_index_ = 0;
  Time last_poll_;
  PendingQueue pending_;
  PendingQueue pending_hops_;
  PostedReceives posted_receives_;
};

}  // namespace allrail
