#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/clock.h"

namespace allrail::bulk {

// The blocks of a KV cache that readers may fetch. Each offer has an ID, a lease, and a list of
// blocks for each section of the cache. Thread-safe.
class OfferTable {
 public:
  using SectionBlocks = std::vector<std::vector<uint32_t>>;  // Block indices, by section.
  struct Offer {
    bool is_released() const { return release_count >= reader_count; }

    uint64_t generation;
    SectionBlocks section_blocks;
    Time expiry_time;
    uint32_t reader_count;
    uint32_t release_count = 0;
    size_t active_copies = 0;
  };
  // While a reference is held, `take_ended_offers` skips the offer and `withdraw_offer` blocks.
  using OfferReference = std::shared_ptr<const Offer>;

  void add_offer(uint64_t offer_id, SectionBlocks section_blocks, Duration lease,
                 uint32_t reader_count);
  // Returns null if the offer is unknown, expired, or released by all its readers.
  OfferReference acquire_offer(uint64_t offer_id);
  // Counts one release. The offer then waits for at least `reader_count` releases in all, since a
  // source may not know how many ranks its reader has.
  void release_offer(uint64_t offer_id, uint32_t reader_count);
  // Removes the offer and waits for copies of its blocks to finish. `take_ended_offers` does not
  // report it.
  void withdraw_offer(uint64_t offer_id);
  // Removes the offers that are expired or fully released. Returns the ID of each, and whether all
  // its readers released it.
  std::vector<std::pair<uint64_t, bool>> take_ended_offers();

 private:
  std::mutex mutex_;
  std::condition_variable copies_finished_;
  std::unordered_map<uint64_t, Offer> offers_;
  uint64_t last_generation_ = 0;
};

}  // namespace allrail::bulk
