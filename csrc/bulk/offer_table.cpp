#include "bulk/offer_table.h"

namespace allrail::bulk {

void OfferTable::add_offer(uint64_t offer_id, SectionBlocks section_blocks, Duration lease,
                           uint32_t reader_count) {
  const std::scoped_lock lock(mutex_);
  offers_.emplace(offer_id, Offer{++last_generation_, std::move(section_blocks),
                                  Clock::now() + lease, reader_count});
}

OfferTable::OfferReference OfferTable::acquire_offer(uint64_t offer_id) {
  std::unique_lock lock(mutex_);
  const auto entry = offers_.find(offer_id);
  if (entry == offers_.end() || entry->second.is_released() ||
      Clock::now() >= entry->second.expiry_time)
    return nullptr;
  Offer* offer = &entry->second;
  ++offer->active_copies;
  lock.unlock();
  return {offer, [this](Offer* acquired) {
            const std::scoped_lock deleter_lock(mutex_);
            if (--acquired->active_copies == 0) copies_finished_.notify_all();
          }};
}

void OfferTable::release_offer(uint64_t offer_id, uint32_t reader_count) {
  const std::scoped_lock lock(mutex_);
  const auto entry = offers_.find(offer_id);
  if (entry == offers_.end()) return;
  Offer& offer = entry->second;
  if (offer.is_released() || Clock::now() >= offer.expiry_time) return;
  offer.reader_count = std::max(offer.reader_count, reader_count);
  ++offer.release_count;
}

void OfferTable::withdraw_offer(uint64_t offer_id) {
  std::unique_lock lock(mutex_);
  auto node = offers_.extract(offer_id);
  if (node) copies_finished_.wait(lock, [&] { return node.mapped().active_copies == 0; });
}

std::vector<std::pair<uint64_t, bool>> OfferTable::take_ended_offers() {
  std::vector<std::pair<uint64_t, bool>> ended;
  const std::scoped_lock lock(mutex_);
  const Time now = Clock::now();
  std::erase_if(offers_, [&](const auto& entry) {
    const auto& [offer_id, offer] = entry;
    const bool has_ended =
        offer.active_copies == 0 && (offer.is_released() || now >= offer.expiry_time);
    if (has_ended) ended.emplace_back(offer_id, offer.is_released());
    return has_ended;
  });
  return ended;
}

}  // namespace allrail::bulk
