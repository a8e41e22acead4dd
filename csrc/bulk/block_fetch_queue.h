// The reader's side of KV block transfers.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>

#include "bulk/segment_list.h"
#include "bulk/transfer_options.h"
#include "mesh/mesh.h"

namespace allrail::bulk {

// The completion queue that all of a reader's BlockFetchQueues share. Thread-safe.
class FetchCompletions {
 public:
  struct Completion {
    uint64_t fetch_id;
    std::string error;             // Empty if all blocks of the fetch were written.
    bool offer_not_found = false;  // The source has no such offer, and nothing was written.
  };

  void add_completion(Completion completion);
  // Removes and returns all completions. Waits up to `timeout` if there are none.
  std::vector<Completion> take_completions(Duration timeout);

 private:
  std::mutex mutex_;
  std::condition_variable not_empty_;
  std::vector<Completion> completions_;
};

// The pending fetches from one source, which run in order of ID. A fetch completes at most once,
// and only after its last write to the cache. Thread-safe; one thread calls `run`.
class BlockFetchQueue {
 public:
  struct Fetch {
    uint64_t offer_id;
    // An index into the offer's blocks. If unset, the fetch must cover the whole offer.
    std::optional<size_t> first_block;
    std::vector<uint32_t> block_indices;
    uint32_t section_index = 0;
    size_t requested_bytes = 0;
    size_t written_bytes = 0;
    uint64_t generation = 0;
  };

  // `block_segments` describes block 0 of the cache, and is first read by `run`. `timeout` bounds
  // the time without a response.
  BlockFetchQueue(std::shared_ptr<const SegmentList> block_segments,
                  std::shared_ptr<FetchCompletions> completions, Duration timeout)
      : block_segments_(std::move(block_segments)),
        completions_(std::move(completions)),
        timeout_(timeout) {}

  // IDs must increase, starting from 1. A fetch of no bytes only checks that the offer exists.
  void add_fetch(uint64_t fetch_id, Fetch fetch);
  // Queues a request that releases this reader's share of the offer's lease.
  void release_offer(uint64_t offer_id, uint32_t reader_count);
  // After this returns, the fetch writes nothing to the cache and adds no completion.
  void cancel_fetch(uint64_t fetch_id);
  bool empty();

  // Returns after `idle_timeout` without work, and may then be called again. Throws if the
  // connection fails.
  void run(Mesh& mesh, Duration idle_timeout, const TransferOptions& options = {});
  // Makes `run` return once no request is pending.
  void stop();
  // Completes every pending fetch with the error `reason`. Call it only after `run` has exited.
  void fail_all_fetches(const std::string& reason);

 private:
  class Worker;

  const std::shared_ptr<const SegmentList> block_segments_;
  const std::shared_ptr<FetchCompletions> completions_;
  const Duration timeout_;

  std::mutex mutex_;                   // Held while the cache is written.
  std::atomic<int> waiter_count_ = 0;  // The worker yields to waiters, since `mutex_` is not fair.
  std::condition_variable changed_;
  std::map<uint64_t, Fetch> fetches_;
  std::deque<std::pair<uint64_t, uint32_t>> pending_releases_;  // Offer ID and reader count.
  bool stopping_ = false;

  std::unique_lock<std::mutex> lock_mutex();
};

}  // namespace allrail::bulk
