#pragma once

#include <cstdint>
#include <optional>

#include "base/flag.h"
#include "link/link.h"

namespace allrail {

// Flow control for a ring of slots in each direction between two ranks.
//
// The receiver returns credit for half a ring at a time, by writing its consumed count to a flag of
// the sender. Credits alternate between two flags, so that credits on different rails cannot
// overwrite each other. `get_flag_offset(batch)` must return the offset of flag `batch % 2` in the
// recv buffer.
struct CreditRing {
  // Whether slot `sent_count` may be written. `recv_buffer` is where the peer's credits arrive.
  template <class GetFlagOffset>
  bool has_free_slot(uint64_t slot_count, const std::byte* recv_buffer,
                     GetFlagOffset get_flag_offset) {
    const uint64_t batch_size = slot_count / 2;
    const uint64_t next_credit = credited_count + batch_size;
    if (flag_equals(recv_buffer + get_flag_offset(next_credit / batch_size), next_credit))
      credited_count = next_credit;
    return sent_count - credited_count < slot_count;
  }

  // Counts slot `consumed_count` as consumed. Returns the write of a credit if one is due.
  template <class GetFlagOffset>
  std::optional<Write> consume_slot(uint64_t slot_count, GetFlagOffset get_flag_offset) {
    const uint64_t batch_size = slot_count / 2;
    if (++consumed_count % batch_size != 0) return std::nullopt;
    return Write{.flag_offset = get_flag_offset(consumed_count / batch_size),
                 .value = consumed_count};
  }

  // All three start at the same multiple of half the ring.
  uint64_t sent_count = 0;
  uint64_t credited_count = 0;  // Slots that the peer has reported as consumed.
  uint64_t consumed_count = 0;
};

}  // namespace allrail
