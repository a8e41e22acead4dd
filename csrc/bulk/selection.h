#pragma once

#include <algorithm>

#include "bulk/segment_list.h"

namespace allrail::bulk {

// The slices of a published content that one reader requested. The published digests do not apply
// to slices, so the server compares each slice's origin with them once it has read the slice.
class Selection {
 public:
  // `published_digests` has the digest of each chunk of the published content.
  Selection(std::shared_ptr<const SegmentList> slices, std::vector<uint64_t> published_digests)
      : slices_(std::move(slices)), published_digests_(std::move(published_digests)) {}

  // Records the published byte range that the slice last appended to `slices` comes from.
  void add_origin(size_t offset, size_t size) {
    if (size == 0) return;
    const size_t end_chunk = (offset + size + kChunkSize - 1) / kChunkSize;
    if (end_chunk > published_digests_.size()) {
      throw_argument_error("slice origin offset=", offset, " size=", size,
                           " is outside the published content of ", published_digests_.size(),
                           " chunks");
    }
    origins_.push_back({slices_->size(), offset / kChunkSize, end_chunk});
  }

  const SegmentList& get_segment_list() const { return *slices_; }
  uint64_t get_published_digest(size_t chunk_index) const {
    return published_digests_[chunk_index];
  }

  // Appends the published chunks of each slice whose last byte is in this range of the selection.
  void list_completed_chunks(size_t offset, size_t size, std::vector<size_t>& chunks) const {
    for (auto origin = std::ranges::upper_bound(origins_, offset, {}, &Origin::slice_end);
         origin != origins_.end() && origin->slice_end <= offset + size; ++origin) {
      for (size_t chunk_index = origin->first_chunk; chunk_index < origin->end_chunk; ++chunk_index)
        chunks.push_back(chunk_index);
    }
  }

 private:
  struct Origin {
    size_t slice_end;
    size_t first_chunk;
    size_t end_chunk;
  };

  std::shared_ptr<const SegmentList> slices_;
  std::vector<uint64_t> published_digests_;
  std::vector<Origin> origins_;
};

}  // namespace allrail::bulk
