#pragma once

#include "collective/communicator.h"

namespace allrail {

// A send or receive on host memory that continues after its constructor returns. It progresses
// while any thread is in `wait`, in `advance_async_transfers` or in another call on the group. The
// group and the array's memory must outlive it. Any thread may use it, and must not hold the
// progress lock.
class AsyncTransfer {
 public:
  // A receive's `peer` may be `Transfer::kAnyPeer`. `id` is nonzero.
  AsyncTransfer(Communicator& group, Caller& caller, Operation operation, const Array& x,
                int64_t peer, int64_t tag, uint64_t id);
  AsyncTransfer(const AsyncTransfer&) = delete;
  AsyncTransfer& operator=(const AsyncTransfer&) = delete;
  // Fails the group if the transfer is unfinished, since the peer cannot be told to skip it.
  ~AsyncTransfer();

  // Returns the peer's rank once the transfer has finished, or nullopt after `max_wait`. The
  // group's timeout also applies, and fails the group when it expires.
  std::optional<int> wait(Caller& caller, Duration max_wait);

 private:
  Communicator& group_;
  const StridedLayout strided_layout_;
  const ArraySlice slice_;
  Transfer transfer_;
  uint64_t sequence_ = 0;
  std::atomic<bool> is_finished_ = false;
};

// Blocks until an asynchronous transfer has finished or none is pending, and returns the ids of
// those that have finished since the previous call. It has no timeout.
std::vector<uint64_t> advance_async_transfers(Communicator& group, Caller& caller);

}  // namespace allrail
