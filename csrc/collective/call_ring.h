#pragma once

#include <atomic>
#include <bit>
#include <vector>

#include "array/array.h"
#include "base/flag.h"
#include "base/ranks.h"
#include "collective/header.h"

namespace allrail {

// One call of a rank, for diagnostics.
// Wire format.
struct CallRecord {
  static constexpr size_t kMaxExtents = 7;
  static constexpr uint32_t kUnknownNdim = UINT32_MAX;

  bool is_collective() const {
    return header.operation != Operation::kSend && header.operation != Operation::kRecv;
  }
  uint64_t get_sequence() const { return static_cast<uint64_t>(header.sequence_or_tag); }
  // The proxy observes only the operation and the sequence of a GPU collective.
  bool has_arguments() const { return header.dtype.size != 0; }
  std::string to_string() const;

  Header header;
  RankSet awaited_peers;  // Zero once the call has finished. A failed call keeps its last value.
  uint32_t ndim;          // Of the caller's input.
  int32_t peer;           // Of a send or a receive. -1 for other calls and for any peer.
  std::array<uint64_t, kMaxExtents> extents;
};

// A ring buffer of the latest CallRecords. One thread at a time writes, and any thread may read
// without blocking it.
template <size_t kCapacity>
class CallRing {
 public:
  // Returns the record's index. `shape` may be null.
  uint64_t push(const Header& header, const Shape* shape, RankSet awaited_peers, int peer = -1) {
    const uint64_t index = count_.load(std::memory_order_relaxed);
    Slot& slot = slots_[index % kCapacity];
#pragma GCC unroll 7
    for (size_t word = 0; word < kAwaitedWord; ++word) {
      uint64_t value;
      std::memcpy(&value, reinterpret_cast<const std::byte*>(&header) + 8 * word, sizeof value);
      slot[word].set(value);
    }
    slot[kAwaitedWord].set(awaited_peers);
    slot[kAwaitedWord + 1].set(static_cast<uint64_t>(peer) << 32 |
                               (shape != nullptr ? shape->ndim : CallRecord::kUnknownNdim));
    const size_t extent_count =
        shape != nullptr ? std::min(shape->ndim, CallRecord::kMaxExtents) : 0;
#pragma GCC unroll 1
    for (size_t dim = 0; dim < extent_count; ++dim)
      slot[kAwaitedWord + 2 + dim].set(shape->extents[dim]);
    count_.store(index + 1, std::memory_order_release);
    return index;
  }

  // The next two methods do nothing if the record has been overwritten. `set_operation` is for a
  // record without arguments.
  void set_awaited_peers(uint64_t index, RankSet peers) {
    if (count_.load(std::memory_order_relaxed) - index <= kCapacity)
      slots_[index % kCapacity][kAwaitedWord].set(peers);
  }

  void set_operation(uint64_t index, Operation operation) {
    static_assert(offsetof(Header, operation) == 0);
    if (count_.load(std::memory_order_relaxed) - index <= kCapacity)
      slots_[index % kCapacity][0].set(static_cast<uint64_t>(operation));
  }

  // Returns the records from index `first_index` on that are still in the ring, oldest first.
  std::vector<CallRecord> read_records(uint64_t first_index = 0) const {
    std::vector<CallRecord> records;
    for (uint64_t index = get_count(); index-- > first_index;) {
      std::array<uint64_t, kWordCount> words{};
      std::ranges::transform(slots_[index % kCapacity], words.begin(), &Counter::get);
      if (get_count() - index >= kCapacity) break;  // The writer may have reached this slot.
      records.push_back(std::bit_cast<CallRecord>(words));
    }
    std::ranges::reverse(records);
    return records;
  }

  uint64_t get_count() const { return count_.load(std::memory_order_acquire); }

 private:
  static constexpr size_t kWordCount = sizeof(CallRecord) / 8;
  static constexpr size_t kAwaitedWord = offsetof(CallRecord, awaited_peers) / 8;
  using Slot = std::array<Counter, kWordCount>;

  std::atomic<uint64_t> count_ = 0;
  std::array<Slot, kCapacity> slots_;
};

}  // namespace allrail
