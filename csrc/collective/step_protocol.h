// The flow-control protocol of all collectives.
//
// A group executes one sequence of steps. In each step, every rank sends one chunk, possibly empty,
// to every peer and consumes one from each. With W = `Layout::window`, step k uses slot k mod 2W
// and sets the slot's flag to k + 1. A collective's first step carries its header.
//
// A rank sends step k only after consuming step k - W. The arrival of a peer's step k - W therefore
// proves that the peer has consumed step k - 2W, so step k may reuse that step's recv and send
// slots. No explicit credits are sent.
//
// CPU ranks on one host swap slots: a rank writes step k into the slot from which it consumed the
// peer's step k - W. Those cache lines are already in its cache, so each line moves between cores
// once per chunk instead of twice.
#pragma once

#include "base/assert.h"
#include "base/cross_core_copier.h"
#include "collective/algorithms.h"
#include "collective/call_recorder.h"
#include "collective/step_receives.h"
#include "mesh/mesh.h"

namespace allrail {

class StepProtocol {
 public:
  StepProtocol(Mesh& mesh, CallRecorder& recorder, uint64_t first_step)
      : mesh_(mesh),
        layout_(mesh.get_layout()),
        fabric_(mesh.get_fabric()),
        recorder_(recorder),
        receives_(mesh),
        send_step_(first_step),
        consume_step_(first_step) {}

  // Runs one collective. While waiting it calls progress_background(), which returns whether it
  // made progress.
  template <class Algorithm, class Steps, class ProgressBackground>
  void run_collective(ProgressWaiter& waiter, const Header& header, const Algorithm& algorithm,
                      Steps& steps, ProgressBackground progress_background) {
    fabric_.set_in_collective(true);
    header_ = &header;
    first_step_ = send_step_;
    end_step_ = first_step_ + algorithm.get_step_count();
    RankSet missing_peers = fabric_.get_peers();
    while (consume_step_ != end_step_) {
      bool has_sent = false;
      if (send_step_ != end_step_ && send_step_ - consume_step_ < layout_.window &&
          consume_step_ - first_step_ >=
              algorithm.get_prerequisite_count(send_step_ - first_step_)) {
        algorithm.send_step(steps, send_step_ - first_step_);
        ++send_step_;
        has_sent = true;
      }
      if (consume_step_ != send_step_) {
        missing_peers = poll_missing_peers(waiter, missing_peers);
        if (missing_peers == 0 && has_sent_unsaved_chunk()) {
          recorder_.record_arrival();
          if (receives_.has_suspended_peers()) receives_.resume_peers();
          algorithm.consume_step(steps, consume_step_ - first_step_);
          ++consume_step_;
          missing_peers = fabric_.get_peers();
          waiter.record_progress();
          continue;
        }
      }
      if (receives_.has_suspended_peers() && have_matching_headers()) receives_.resume_peers();
      const bool had_activity = waiter.poll();
      if (has_sent) {
        waiter.record_progress();
      } else if (!progress_background() && !had_activity) {
        recorder_.record_idle_poll(missing_peers, consume_step_ == first_step_);
        const RankSet awaited_peers =
            missing_peers != 0 ? missing_peers : fabric_.get_pending_peers(fabric_.get_peers());
        waiter.wait_idle(awaited_peers,
                         [&] { return awaited_peers | get_missing_peers(end_step_ - 1); });
      }
    }
    fabric_.set_in_collective(false);
    waiter.flush(fabric_.get_peers());
  }

  // Valid only between collectives. `set_next_step` accounts for steps that GPU kernels have
  // executed.
  uint64_t get_next_step() const { return send_step_; }
  void set_next_step(uint64_t step) { send_step_ = consume_step_ = step; }
  uint64_t get_consume_step() const { return consume_step_; }

  // The peers whose chunk of `step` has not arrived.
  RankSet get_missing_peers(uint64_t step) const {
    RankSet ranks = 0;
    for_each_rank(fabric_.get_peers(), [&](int peer) {
      if (load_flag(get_recv_slot(peer, step)) <= step) ranks |= make_rank_mask(peer);
    });
    return ranks;
  }

  // `is_encoded` marks `chunk` as losslessly encoded. A `Chunk` has size() and copy_to().
  template <class Chunk>
  void send_to(int peer, const Chunk& chunk, SourceLifetime lifetime, bool is_encoded = false) {
    std::byte* shared_slot = nullptr;
    post_chunk(peer, chunk, lifetime, is_encoded, shared_slot);
  }

  void send_to_all(const ArraySlice& chunk, SourceLifetime lifetime, bool is_encoded = false) {
    std::byte* shared_slot = nullptr;
    if (lifetime == SourceLifetime::kUntilReduced && can_save_while_reducing(chunk))
      unsaved_chunk_ = chunk.get_contiguous_data();
    fabric_.for_each_peer(fabric_.get_peers(), [&](int peer) {
      post_chunk(peer, chunk, lifetime, is_encoded, shared_slot);
    });
  }

  // Registers the destination of `step` from `peer`, so that the link can deliver it zero-copy.
  void post_receive(int peer, size_t step, const ArraySlice& destination) {
    // The caller's memory must not be written until the headers are known to match.
    receives_.post_destination(peer, first_step_ + step, destination, consume_step_ == first_step_);
  }

  void receive_from(int peer, const ArraySlice& destination, CopyMode copy_mode) const {
    if (!receives_.is_delivered(peer, consume_step_, destination))
      destination.copy_from(get_received_payload(peer), copy_mode);
  }

  // Calls reduce(backup), which must copy the chunk that it overwrites to `backup` if that is not
  // null. An in-place call can then be sent zero-copy without waiting for an ACK: a failover
  // resends the backup. It replaces a peer's chunk, whose cache lines the reduction has just
  // loaded. That slot is next written 2W steps later, when every rank has consumed this step.
  template <class Reduce>
  void reduce_with_backup(Reduce reduce) {
    if (unsaved_chunk_ == nullptr) return reduce(nullptr);
    std::byte* backup = get_recv_slot(std::countr_zero(fabric_.get_peers()), consume_step_) +
                        Layout::kPayloadOffset;
    reduce(backup);
    for_each_rank(fabric_.get_peers(),
                  [&](int peer) { get_channel(peer).move_sources(unsaved_chunk_, backup); });
    unsaved_chunk_ = nullptr;
  }

  const std::byte* get_received_payload(int peer) const {
    return get_recv_slot(peer, consume_step_) + Layout::kPayloadOffset;
  }
  bool is_received_chunk_encoded(int peer) const {
    return is_lossless(header_->encoding) &&
           codec::load_value<uint64_t>(get_recv_slot(peer, consume_step_) + kEncodedMarkOffset) ==
               make_mark(consume_step_);
  }
  bool is_on_network(int peer) const { return !get_peer_slots(peer).is_peer_mapped(); }

 private:
  uint64_t make_mark(uint64_t step) const {
    return make_encoded_mark(step == first_step_, static_cast<uint64_t>(header_->sequence_or_tag),
                             step + 1);
  }

  const PeerSlots& get_peer_slots(int peer) const { return mesh_.get_peer_slots(peer); }
  Channel& get_channel(int peer) const { return get_peer_slots(peer).get_channel(); }

  template <class Predicate>
  bool holds_for_all_peers(Predicate predicate) const {
    bool holds = true;
    for_each_rank(fabric_.get_peers(), [&](int peer) { holds = holds && predicate(peer); });
    return holds;
  }

  // A header precedes its chunk and has the call's sequence number, so it can be checked before the
  // flag is set. That is safe only where this thread's polls are what writes the slot.
  bool have_matching_headers() const {
    return holds_for_all_peers([&](int peer) {
      const std::byte* slot = get_recv_slot(peer, first_step_);
      return (get_channel(peer).supports_zero_copy() || flag_equals(slot, first_step_ + 1)) &&
             read_header(slot) == *header_;
    });
  }

  bool is_swapping_slots() const { return layout_.transport == TransportType::kShm; }

  std::byte* get_recv_slot(int peer, uint64_t step) const {
    const bool is_swapped = is_swapping_slots() && (step & layout_.window) != 0;
    return is_swapped ? get_peer_slots(peer).get_send_slot(
                            layout_.get_step_slot_offset(step - layout_.window))
                      : get_peer_slots(peer).get_recv_slot(layout_.get_step_slot_offset(step));
  }

  template <class Chunk>
  void send_in_place(int peer, const Chunk& chunk) {
    std::byte* slot = get_recv_slot(peer, send_step_ - layout_.window);
    const auto copy = [&](CopyMode mode) { chunk.copy_to(slot + Layout::kPayloadOffset, mode); };
    header_->operation == Operation::kBroadcast ? cross_core_copier_.run_copy(chunk.size(), copy)
                                                : copy(CopyMode::kPlain);
    // The header is written after the payload because the peer is polling its cache line.
    if (send_step_ == first_step_) PeerSlots::write_header(slot, *header_);
    store_flag(slot, send_step_ + 1);
    get_channel(peer).add_sent_bytes(chunk.size() +
                                     (send_step_ == first_step_ ? sizeof(Header) : 0));
  }

  // Only for a call of one step, since the reduction must wait until the chunk is sent.
  bool can_save_while_reducing(const ArraySlice& chunk) const {
    return end_step_ - first_step_ == 1 && chunk.size() >= size_t{8} << 10 &&
           fabric_.get_peers() != 0 &&
           holds_for_all_peers([&](int peer) { return get_channel(peer).can_move_sources(); });
  }
  bool has_sent_unsaved_chunk() const {
    return unsaved_chunk_ == nullptr ||
           holds_for_all_peers([&](int peer) { return get_channel(peer).has_sent_all(); });
  }

  // If `shared_slot` is not null, `chunk` is already staged there. Otherwise it is set to this
  // peer's send slot if other peers' writes can use that slot too.
  template <class Chunk>
  void post_chunk(int peer, const Chunk& chunk, SourceLifetime lifetime, bool is_encoded,
                  std::byte*& shared_slot) {
    ALLRAIL_ASSERT(chunk.size() <= layout_.max_chunk_size);
    ALLRAIL_ASSERT(!is_encoded || !is_swapping_slots());
    if (is_swapping_slots()) return send_in_place(peer, chunk);
    const PeerSlots& slots = get_peer_slots(peer);
    const size_t slot_offset = layout_.get_step_slot_offset(send_step_);
    std::byte* send_slot = shared_slot != nullptr && !slots.is_peer_mapped()
                               ? shared_slot
                               : slots.get_send_slot(slot_offset);
    if (send_step_ == first_step_) PeerSlots::write_header(send_slot, *header_);
    if (is_encoded) codec::store_value(send_slot + kEncodedMarkOffset, make_mark(send_step_));
    WriteRequest request = PeerSlots::make_write_request(
        send_slot, slot_offset, send_step_ == first_step_ || is_encoded, chunk.size(),
        send_step_ + 1, end_step_ - first_step_ > 1);
    if constexpr (std::is_same_v<Chunk, ArraySlice>) {
      // A zero-copy call must wait for an ACK, which takes as long as copying about 200 KiB.
      request.zero_copy =
          unsaved_chunk_ != nullptr ||
          (lifetime == SourceLifetime::kStable && can_use_zero_copy(slots.get_channel(), chunk) &&
           chunk.size() * (end_step_ - first_step_) >= size_t{200} << 10);
      if (request.zero_copy) {
        request.write.tail = chunk.get_contiguous_data();
        request.write.head_size = request.write.size - chunk.size();
      }
    }
    if (!request.zero_copy && send_slot != shared_slot) {
      chunk.copy_to(send_slot + Layout::kPayloadOffset);
      if (!slots.is_peer_mapped()) shared_slot = send_slot;
    }
    request.write.signaled = send_step_ + 1 == end_step_ && unsaved_chunk_ == nullptr &&
                             (request.zero_copy || slots.get_channel().has_zero_copy_writes());
    slots.get_channel().post(request);
  }

  RankSet poll_missing_peers(ProgressWaiter& waiter, RankSet missing_peers) const {
    for_each_rank(missing_peers, [&](int peer) {
      const std::byte* slot = get_recv_slot(peer, consume_step_);
      if (!flag_equals(slot, consume_step_ + 1)) return;
      missing_peers &= ~make_rank_mask(peer);
      if (consume_step_ != first_step_ || read_header(slot) == *header_) return;
      Header remote = read_header(slot);
      if (is_received_chunk_encoded(peer)) remote.sequence_or_tag = header_->sequence_or_tag;
      if (remote != *header_)
        waiter.fail(make_mismatch_failure(fabric_.get_rank(), *header_, peer, remote));
    });
    return missing_peers;
  }

  const Mesh& mesh_;
  const Layout& layout_;
  Fabric& fabric_;
  CallRecorder& recorder_;
  StepReceives receives_;
  CrossCoreCopier cross_core_copier_;

  uint64_t send_step_;
  uint64_t consume_step_;
  const Header* header_ = nullptr;
  uint64_t first_step_ = 0;
  uint64_t end_step_ = 0;
  const std::byte* unsaved_chunk_ = nullptr;  // See reduce_with_backup.
};

}  // namespace allrail
