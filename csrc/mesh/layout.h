// The layout of a rank's arena. It depends only on the rank count, the transport and whether
// relaying is enabled, never on the rail count. It is constexpr arithmetic so that GPU kernels can
// use it.
//
//   arena   | recv buffer of each peer ... | send buffer of each peer ... |
//   buffer  | spare flag, credit flags | step slots ... | message slots ... | polled buffers |
//           | probe buffer | relay slots |
//   slot    | flag (8) | header (56) | payload | padding |
//
// A peer writes only to the recv buffer assigned to it. Data for a peer is staged at the same
// offset in that peer's send buffer, and stays there until the peer has consumed it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "fabric/relay/relay_layout.h"

namespace allrail {

// Compared between ranks at start-up. Increment it with any change to a layout, frame or schedule.
constexpr int kProtocolVersion = 4;

// The slowest transport in a group determines the buffer sizes for all of its links.
enum class TransportType : uint8_t { kShm, kLoopback, kVerbs, kTcp };

// Wire format.
struct Layout {
  // Arm's largest page size. Each peer's buffer is page-aligned because it is mapped separately.
  static constexpr size_t kPageSize = size_t{64} << 10;
  static constexpr size_t kHeaderOffset = 8;
  static constexpr size_t kPayloadOffset = 64;
  static constexpr size_t kSpareFlagOffset = 0;
  static constexpr size_t kMessageSlotCount = 16;
  // See cuda/polled_sum.h. A rank sets the ready flag once its polled buffers are initialized.
  static constexpr size_t kPolledReadyFlagOffset = 3 * kPayloadOffset;
  static constexpr size_t kPolledBufferCount = 3;
  static constexpr size_t kPolledDigestBytes = size_t{8} << 10;
  static constexpr size_t kMinRailChunkSize = size_t{32} << 10;
  static constexpr size_t kMaxReducedChunkSize = size_t{512} << 10;  // It stays in the cache.
  static constexpr size_t kBulkChunkSize = size_t{255} << 10;        // Four loopback packets.

  constexpr Layout(int group_size, TransportType slowest_transport, bool enable_relay = false,
                   uint8_t relay_only_ranks = 0)
      : rank_count(group_size),
        transport(slowest_transport),
        relay_enabled(enable_relay),
        relay_only_count(relay_only_ranks) {
    switch (transport) {
      case TransportType::kShm:
        // Chunks are small enough to stay in cache between the copy and the reduction. More than
        // two ranks may share cores, so they get more work per scheduler time slice.
        window = rank_count == 2 ? 2 : 4, max_chunk_size = window << 14,
        min_chunk_size = size_t{16} << 10;
        break;
      case TransportType::kLoopback:
        // Loopback has no network latency to hide, and a chunk costs about 10 us in the kernel.
        window = 2, min_chunk_size = size_t{1} << 20, max_chunk_size = size_t{2} << 20;
        break;
      case TransportType::kVerbs:
        // Even an LLM decode-sized message benefits from striping over two rails.
        min_chunk_size = kMinRailChunkSize;
        // GPU ranks on one host also use this transport type, and never relay.
        if (!relay_enabled && rank_count > 1 && rank_count <= 8)
          polled_capacity = (size_t{256} / static_cast<size_t>(rank_count - 1)) << 10;
        break;
      case TransportType::kTcp: break;  // Each chunk costs system calls. See adapt_to_rate.
    }
    slot_padding = transport >= TransportType::kVerbs ? 64 : 0;
    constexpr size_t kTargetArenaSize = size_t{64} << 20;
    message_chunk_size = transport == TransportType::kShm
                             ? size_t{32} << 10
                             : std::min(max_chunk_size / 2, size_t{256} << 10);
    while (get_arena_size() > kTargetArenaSize && max_chunk_size > kPageSize)
      max_chunk_size /= 2, message_chunk_size /= 2;
    while (get_arena_size() > kTargetArenaSize && window > 4) window /= 2;
    min_chunk_size = std::min(min_chunk_size, max_chunk_size);
  }

  // Splits smaller messages if `rail_bytes_per_second` is low, so that they use every rail. One
  // more chunk costs about 15 us in system calls, so it must occupy its rail for much longer.
  constexpr void adapt_to_rate(double rail_bytes_per_second) {
    const auto size = static_cast<size_t>(std::clamp(rail_bytes_per_second * 80e-6, 0.0, 1e9));
    min_chunk_size = std::min(min_chunk_size, std::max(size, size_t{kMinRailChunkSize}));
  }

  // The layout of a bulk connection. Data uses the message slots. Only the self-test uses the step
  // slots, one for each possible rail.
  static constexpr Layout make_bulk_layout(TransportType transport) {
    Layout layout(2, transport);
    layout.window = 4;
    layout.max_chunk_size = layout.min_chunk_size = size_t{8} << 10;
    layout.message_chunk_size = kBulkChunkSize;
    layout.polled_capacity = 0;
    return layout;
  }

  // Offsets within one peer's recv or send buffer.
  static constexpr size_t get_credit_flag_offset(uint64_t batch) {
    return kPayloadOffset * (1 + batch % 2);
  }
  constexpr size_t get_step_slot_offset(uint64_t step) const {
    return kFirstSlotOffset + slot_padding + (step & (2 * window - 1)) * get_step_stride();
  }
  constexpr size_t get_message_slot_offset(uint64_t message_index) const {
    return get_message_ring_offset() +
           message_index % kMessageSlotCount * (kPayloadOffset + message_chunk_size);
  }

  constexpr size_t get_polled_buffer_offset(size_t index) const {
    return get_message_ring_offset() + kMessageSlotCount * (kPayloadOffset + message_chunk_size) +
           (polled_capacity != 0 ? index * (kPolledDigestBytes + polled_capacity) : 0);
  }

  constexpr size_t get_probe_buffer_offset() const {
    return get_polled_buffer_offset(kPolledBufferCount);
  }
  constexpr size_t get_probe_buffer_size() const {
    return transport == TransportType::kShm ? 0 : size_t{192} << 10;
  }
  constexpr RelayLayout get_relay_layout() const {
    return {get_probe_buffer_offset() + get_probe_buffer_size(),
            relay_enabled ? get_peer_count() : 0, get_peer_count() < 4 ? size_t{8} : size_t{4},
            kPayloadOffset + max_chunk_size};
  }

  // Offsets within the arena of `rank`.
  constexpr size_t get_recv_buffer_offset(int rank, int peer) const {
    return static_cast<size_t>(peer < rank ? peer : peer - 1) * get_peer_buffer_size();
  }
  constexpr size_t get_send_buffer_offset(int rank, int peer) const {
    return get_total_recv_size() + get_recv_buffer_offset(rank, peer);
  }

  constexpr size_t get_peer_buffer_size() const {
    return (get_relay_layout().get_end_offset() + kPageSize - 1) / kPageSize * kPageSize;
  }
  constexpr size_t get_arena_size() const {
    return rank_count > 1 ? 2 * get_total_recv_size() : kPageSize;
  }

  int rank_count;
  TransportType transport;
  bool relay_enabled;
  // Ranks that only relay. They are numbered from `rank_count`, and have buffers like any peer.
  uint8_t relay_only_count;
  size_t window = 16;  // Maximum number of steps sent but not consumed; a power of two.
  size_t max_chunk_size = size_t{256} << 10;
  size_t min_chunk_size = size_t{256} << 10;  // Messages up to this size are not split.
  size_t message_chunk_size = 0;
  // Follows each step's payload. It aligns the next payload to a GPU's 128-byte cache lines.
  size_t slot_padding = 0;
  size_t polled_capacity = 0;  // The largest polled all-reduce, in bytes.

 private:
  static constexpr size_t kFirstSlotOffset = 4 * kPayloadOffset;

  constexpr size_t get_peer_count() const {
    return static_cast<size_t>(rank_count + relay_only_count - 1);
  }
  constexpr size_t get_step_stride() const {
    return slot_padding + kPayloadOffset + max_chunk_size;
  }
  constexpr size_t get_message_ring_offset() const {
    return kFirstSlotOffset + 2 * window * get_step_stride() + 2 * slot_padding;  // 128-aligned.
  }
  constexpr size_t get_total_recv_size() const { return get_peer_count() * get_peer_buffer_size(); }
};

}  // namespace allrail
