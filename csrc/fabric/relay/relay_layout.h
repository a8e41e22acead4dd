#pragma once

#include <cstddef>
#include <cstdint>

namespace allrail {

// Maximum size of a group that uses relaying.
constexpr int kMaxRelayRanks = 8;

// Layout of the relay rings within a peer's buffers. A frame that has made k hops uses ring k, so a
// full ring waits only for a ring with a higher index, and a cycle of ranks cannot deadlock.
//
//   ring   | two credit flags | slots ... |
//   slot   | flag (8) | frame (56) | payload of one write |
struct RelayLayout {
  static constexpr size_t kCacheLine = 64;

  constexpr size_t get_credit_flag_offset(size_t ring, uint64_t batch) const {
    return offset + ring * get_ring_size() + batch % 2 * kCacheLine;
  }
  constexpr size_t get_slot_offset(size_t ring, uint64_t sequence) const {
    return offset + ring * get_ring_size() + 2 * kCacheLine +
           sequence % slot_count * (kCacheLine + max_write_size);
  }
  constexpr size_t get_ring_size() const {
    return 2 * kCacheLine + slot_count * (kCacheLine + max_write_size);
  }
  constexpr size_t get_end_offset() const { return offset + ring_count * get_ring_size(); }

  size_t offset = 0;
  size_t ring_count = 0;
  size_t slot_count = 0;
  size_t max_write_size = 0;
};

}  // namespace allrail
