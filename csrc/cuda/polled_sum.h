// A small all-reduce among GPU ranks on one host. Receivers poll the data itself instead of a flag.
//
//   recv buffer    ... | polled buffer 0 | polled buffer 1 | polled buffer 2 | ...
//   polled buffer  | one header digest per block, 128 bytes apart | payload |
//
// Every word of an unused buffer holds the all-ones sentinel. Senders never transmit that word: it
// is NaN in each type, so they substitute another NaN, and all NaN sums are canonicalized anyway. A
// thread stores its packs into each peer's buffer, polls its local buffer until no word is the
// sentinel, sums, and restores the sentinel. This needs no fence, flag or store ordering. Calls use
// the buffers round-robin: a peer reuses one only after receiving this rank's data for two later
// calls. Shared memory has no failover, so no write is ever repeated.
//
// A polled call does not advance the step counter. If a peer runs the same call with the step
// protocol (its array is strided or in host memory), or runs a different call, its step flag
// arrives instead. No pack can then complete on any rank, so all ranks reset the data that they
// sent to the sentinel and fall back to the step protocol. spec/polled_sum.pml models this.
#pragma once

#include "cuda/arithmetic.h"
#include "cuda/kernel_call.h"

namespace allrail::gpu {

enum class PollResult : uint8_t { kArrived, kFailed, kFallBack };

// `kPair` specializes for two ranks, which removes the loops over peers.
template <class Format, bool kPair>
class PolledSum {
 public:
  // Loads this thread's first pack together with the counters, so that their latencies overlap.
  ALLRAIL_DEVICE explicit PolledSum(const PolledSumCall& call)
      : call_(call),
        context_(call.step_call.context),
        kernel_call_(context_, call.state->collectives, call.step_call.header),
        cursor_(call.row_bytes, get_block_row() * call.chunk_size),
        chunk_end_(std::min((get_block_row() + 1) * call.chunk_size, call.size)),
        buffer_index_(call.state->polled.buffer_index),
        bytes_sent_(call.state->polled.bytes_sent) {
    if (is_active()) first_pack_ = load_input_pack(get_first_offset());
  }

  ALLRAIL_DEVICE uint32_t get_first_offset() const { return cursor_.get_offset(); }
  ALLRAIL_DEVICE bool is_active() const { return get_first_offset() < chunk_end_; }
  ALLRAIL_DEVICE BytePack get_last_sum() const { return last_sum_; }

  // Every thread of the block must call it, and all get the same result. On kArrived, the block has
  // stored its part of the output.
  ALLRAIL_DEVICE PollResult run() {
    if (!kernel_call_.can_start()) return PollResult::kFailed;
    send([&](uint32_t offset) { return avoid_sentinel(load_local_pack(offset)); },
         reinterpret_bits<BytePack>(call_.digest));
    if (get_thread_index() == get_thread_count() - 1) record_block_start();
    const PollResult result = receive();
    if (result == PollResult::kArrived) {
      for_each_assigned_peer([&](unsigned peer_index) {
        store_polled(get_digest_address(peer_index), make_all_ones());
      });
    } else if (result == PollResult::kFallBack) {
      send([](uint32_t /*offset*/) { return make_all_ones(); }, make_all_ones());
    }
    if (is_last_to_start_ && result == PollResult::kArrived) store_counters();
    return result;
  }

 private:
  static constexpr uint32_t kSentinel = ~0U;
  static constexpr uint32_t kDigestStride = Layout::kPolledDigestBytes / kMaxGridBlocks;
  static constexpr auto kDataOffset = static_cast<uint32_t>(Layout::kPolledDigestBytes);
  // After this many failed polls, only one thread polls for the block, to reduce bus traffic.
  static constexpr int kMaxFailedPolls = 8;

  static ALLRAIL_DEVICE bool has_sentinel(BytePack pack) {
    return pack.x == kSentinel || pack.y == kSentinel || pack.z == kSentinel || pack.w == kSentinel;
  }

  static ALLRAIL_DEVICE BytePack avoid_sentinel(BytePack pack) {
    const auto clamp_word = [](uint32_t word) { return std::min(word, kSentinel - 1); };
    return {clamp_word(pack.x), clamp_word(pack.y), clamp_word(pack.z), clamp_word(pack.w)};
  }

  static ALLRAIL_DEVICE unsigned get_block_index() {
    return get_block_row() * get_tile_count() + get_tile_index();
  }

  ALLRAIL_DEVICE unsigned get_peer_count() const {
    return kPair ? 1 : static_cast<unsigned>(context_.layout.rank_count) - 1;
  }

  ALLRAIL_DEVICE int get_peer_rank(unsigned peer_index) const {
    return static_cast<int>(peer_index) + (static_cast<int>(peer_index) < context_.rank ? 0 : 1);
  }

  // Calls visit(peer_index) for each peer whose digest this thread handles.
  template <class Visit>
  ALLRAIL_DEVICE void for_each_assigned_peer(Visit visit) const {
    if constexpr (kPair) {
      if (get_thread_index() == 0) visit(0);
    } else {
      ALLRAIL_NO_UNROLL
      for (unsigned peer_index = get_thread_index(); peer_index < get_peer_count();
           peer_index += get_thread_count())
        visit(peer_index);
    }
  }

  // `offset` is relative to the current polled buffer.
  ALLRAIL_DEVICE std::byte* get_send_address(unsigned peer_index, uint32_t offset) const {
    const uint32_t buffer_offset = buffer_index_ * call_.buffer_stride + offset;
    return call_.send_buffers[peer_index] + buffer_offset;
  }
  ALLRAIL_DEVICE std::byte* get_recv_address(unsigned peer_index, uint32_t offset) const {
    const uint32_t arena_offset = (kPair ? 0 : peer_index * context_.peer_buffer_size) +
                                  buffer_index_ * call_.buffer_stride + offset;
    return call_.recv_buffer + arena_offset;
  }
  ALLRAIL_DEVICE std::byte* get_digest_address(unsigned peer_index) const {
    return get_recv_address(peer_index, get_block_index() * kDigestStride);
  }

  ALLRAIL_DEVICE bool matches_local_digest(BytePack digest) const {
    const auto local_digest = reinterpret_bits<BytePack>(call_.digest);
    return digest.x == local_digest.x && digest.y == local_digest.y && digest.z == local_digest.z &&
           digest.w == local_digest.w;
  }

  ALLRAIL_DEVICE BytePack load_input_pack(uint32_t offset) const {
    return *reinterpret_cast<const BytePack*>(call_.x + offset);
  }
  ALLRAIL_DEVICE BytePack load_local_pack(uint32_t offset) const {
    return offset == get_first_offset() ? first_pack_ : load_input_pack(offset);
  }

  template <class GetPack>
  ALLRAIL_DEVICE void send(GetPack get_pack, BytePack digest) const {
    for_each_assigned_peer([&](unsigned peer_index) {
      store_polled(get_send_address(peer_index, get_block_index() * kDigestStride), digest);
    });
    cursor_.for_each_pack(chunk_end_, [&](uint32_t offset) {
      const BytePack pack = get_pack(offset);
      ALLRAIL_NO_UNROLL
      for (unsigned peer_index = 0; peer_index < get_peer_count(); ++peer_index)
        store_polled(get_send_address(peer_index, kDataOffset + offset), pack);
    });
  }

  // The last block to start will advance the counters, which all other blocks have read by then.
  ALLRAIL_DEVICE void record_block_start() {
    const uint32_t block_count = get_tile_count() * get_block_row_count();
    is_last_to_start_ = fetch_increment_wrapping(&call_.state->polled.started_blocks,
                                                 block_count) == block_count - 1;
    if (get_block_index() != 0) return;
    store_relaxed_sys(&context_.control_block->sequence, kernel_call_.get_sequence());
    store_relaxed_sys(&context_.control_block->operation,
                      static_cast<uint64_t>(call_.step_call.header.operation));
  }

  ALLRAIL_DEVICE void store_counters() const {
    DeviceState& state = *call_.state;
    const uint64_t bytes_sent = bytes_sent_ + call_.size + sizeof(Header);
    state.collectives.sequence = kernel_call_.get_sequence();
    state.polled.buffer_index =
        buffer_index_ + 1 < Layout::kPolledBufferCount ? buffer_index_ + 1 : 0;
    state.polled.bytes_sent = bytes_sent;
    store_relaxed_sys(&context_.control_block->polled_bytes_sent, bytes_sent);
  }

  // If every peer's pack at `offset` has arrived, stores their sum and returns true.
  ALLRAIL_DEVICE bool try_sum_pack(uint32_t offset) {
    const ReceivedPacks received{get_recv_address(0, kDataOffset + offset),
                                 context_.peer_buffer_size, context_.rank};
    if constexpr (kPair) {
      const BytePack peer_pack = load_polled(received.first_address);
      if (has_sentinel(peer_pack)) return false;
      store_polled(received.first_address, make_all_ones());
      // Addition of two values is commutative.
      last_sum_ = add_packs<Format>(load_local_pack(offset), peer_pack);
    } else {
      bool arrived = true;
      last_sum_ = reduce_pack<Format, 4>(
          ReduceOp::kSum, context_.layout.rank_count,
          [&](int rank) {
            return rank == received.rank ? load_local_pack(offset)
                                         : load_polled(received.get_address(rank));
          },
          [&](int rank, BytePack pack) {
            arrived &= rank == received.rank || !has_sentinel(pack);
          });
      if (!arrived) return false;
      for_each_rank_in(context_.direct_peers, [&](int peer) {
        store_polled(received.get_address(peer), make_all_ones());
      });
    }
    store(call_.out + offset, last_sum_);
    return true;
  }

  ALLRAIL_DEVICE PollResult receive() {
    ChunkCursor cursor = cursor_;
    unsigned peer_index = get_thread_index();  // Index of the next digest that this thread checks.
    const auto is_complete = [&] {
      return cursor.get_offset() >= chunk_end_ && peer_index >= get_peer_count();
    };
    WaitTimer timer;
    PollResult result = PollResult::kArrived;
    while (result == PollResult::kArrived) {
      ALLRAIL_NO_UNROLL
      for (int failed_polls = 0; !is_complete() && failed_polls < kMaxFailedPolls;) {
        const bool needs_digest = peer_index < get_peer_count();
        const BytePack digest =
            needs_digest ? load_polled(get_digest_address(peer_index)) : BytePack{};
        if (cursor.get_offset() < chunk_end_ && try_sum_pack(cursor.get_offset())) {
          cursor.advance();
        } else {
          ++failed_polls;
        }
        if (needs_digest && matches_local_digest(digest)) peer_index += get_thread_count();
      }
      if (sync_threads_and(is_complete())) break;
      const PollResult thread_result =
          get_thread_index() == 0 ? wait_for_digests(timer) : PollResult::kArrived;
      if (!sync_threads_and(thread_result != PollResult::kFailed)) result = PollResult::kFailed;
      if (!sync_threads_and(thread_result != PollResult::kFallBack)) result = PollResult::kFallBack;
    }
    if (timer.poll_count != 0) store_relaxed_sys(get_awaited_peers_word(), 0);
    return result;
  }

  // Whether the peer has sent a first step with this call's sequence, rather than the next call's.
  ALLRAIL_DEVICE bool is_peer_using_steps(unsigned peer_index) const {
    const std::byte* slot = context_.recv_buffers + size_t{peer_index} * context_.peer_buffer_size +
                            context_.layout.get_step_slot_offset(kernel_call_.get_first_step());
    const std::byte* sequence_address =
        slot + Layout::kHeaderOffset + offsetof(Header, sequence_or_tag);
    return load_acquire_sys(reinterpret_cast<const uint64_t*>(slot)) ==
               kernel_call_.get_first_step() + 1 &&
           load_relaxed_sys(reinterpret_cast<const uint64_t*>(sequence_address)) ==
               kernel_call_.get_sequence();
  }

  ALLRAIL_DEVICE RankSet* get_awaited_peers_word() const {
    return &context_.control_block->awaited_peers[get_block_index()];
  }

  // One thread waits on behalf of its block. It publishes the awaited peers for the proxy to
  // monitor.
  ALLRAIL_DEVICE PollResult wait_for_digests(WaitTimer& timer) const {
    uint64_t* fallback_flag = &call_.state->polled.fallback_flag;
    for (RankSet reported_peers = 0; kernel_call_.should_keep_waiting(timer);) {
      // Block 0 checks for a step flag on every eighth poll only, since that read delays the next
      // poll.
      const bool check_for_step = get_block_index() == 0 && timer.poll_count % 8 == 1;
      RankSet missing_peers = 0;
      ALLRAIL_NO_UNROLL
      for (unsigned peer_index = 0; peer_index < get_peer_count(); ++peer_index) {
        const BytePack digest = load_polled(get_digest_address(peer_index));
        if (matches_local_digest(digest)) continue;
        if (!has_sentinel(digest)) {
          kernel_call_.report_fault(Fault::Kind::kDigestMismatch, [&](Fault& fault) {
            fault.peer = get_peer_rank(peer_index);
            fault.remote_digest = reinterpret_bits<HeaderDigest>(digest);
          });
          return PollResult::kFailed;
        }
        missing_peers |= make_rank_mask(get_peer_rank(peer_index));
        if (check_for_step && is_peer_using_steps(peer_index))
          store_relaxed_sys(fallback_flag, kernel_call_.get_first_step() + 1);
      }
      // Any peer may have stopped between its digest and its data.
      const RankSet awaited_peers = missing_peers != 0 ? missing_peers : context_.direct_peers;
      if (awaited_peers != reported_peers)
        store_relaxed_sys(get_awaited_peers_word(), reported_peers = awaited_peers);
      if (missing_peers == 0) return PollResult::kArrived;
      if (load_relaxed_sys(fallback_flag) == kernel_call_.get_first_step() + 1)
        return PollResult::kFallBack;
    }
    return PollResult::kFailed;
  }

  const PolledSumCall& call_;
  const KernelContext& context_;
  const KernelCall kernel_call_;
  const ChunkCursor cursor_;
  const uint32_t chunk_end_;  // End offset of this block row's chunk.
  const uint32_t buffer_index_;
  const uint64_t bytes_sent_;
  BytePack first_pack_{};
  BytePack last_sum_{};
  bool is_last_to_start_ = false;
};

}  // namespace allrail::gpu
