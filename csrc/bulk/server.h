#pragma once

#include <mutex>

#include "bulk/change_mask.h"
#include "bulk/offer_table.h"
#include "bulk/registered_regions.h"
#include "bulk/selection.h"
#include "bulk/transfer_options.h"
#include "mesh/mesh.h"

namespace allrail::bulk {

// Serves readers' requests for one SegmentList, one thread per reader.
class Server {
 public:
  // `bytes_per_second` limits the total rate to all readers; zero means no limit. With `offers`,
  // `segment_list` describes block 0 of a KV cache. `changes` has the bytes that differ from the
  // previous revision. Reads all of `segment_list` if that is weights on a GPU.
  Server(std::shared_ptr<const SegmentList> segment_list, double bytes_per_second,
         std::shared_ptr<OfferTable> offers = nullptr,
         std::shared_ptr<const ChangeMask> changes = nullptr);

  // Returns when the connection fails or ends, after which neither it nor a NIC reads a segment.
  // Updates `request_count` with the number of requests served. With a `selection`, request offsets
  // refer to the slices that this reader selected.
  void serve(Mesh& mesh, Counter& request_count, const Selection* selection = nullptr,
             const TransferOptions& options = {});
  uint64_t get_bytes_sent() const { return bytes_sent_; }
  // The part of those that links read from the content itself.
  uint64_t get_zero_copy_bytes() const { return zero_copy_bytes_; }

 private:
  class Session;

  // Returns the delay until the rate limit allows `byte_count` bytes. If the delay is zero, the
  // bytes are reserved.
  Duration reserve_bandwidth(size_t byte_count);
  // Counts `sent_bytes`, and returns the rest of the reservation to the rate limit.
  void record_sent_bytes(size_t sent_bytes, size_t reserved_bytes);
  Duration get_send_duration(size_t byte_count) const;
  const RegionTable& get_regions();

  const std::shared_ptr<const SegmentList> segment_list_;
  const std::shared_ptr<OfferTable> offers_;
  const std::shared_ptr<const ChangeMask> changes_;
  const double bytes_per_second_;
  // For weights on a GPU, each chunk's checksum when it was published. A GPU cannot verify digests.
  std::vector<uint64_t> published_checksums_;
  std::atomic<uint64_t> bytes_sent_ = 0;
  std::atomic<uint64_t> zero_copy_bytes_ = 0;
  std::atomic<bool> has_sent_from_regions_ = false;
  std::mutex mutex_;
  Time next_send_time_;
  std::optional<RegionTable> regions_;
};

}  // namespace allrail::bulk
