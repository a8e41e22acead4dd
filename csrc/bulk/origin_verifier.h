#pragma once

#include "bulk/device_slots.h"
#include "bulk/selection.h"

namespace allrail::bulk {

// Computes the GPU checksums of these chunks of `content`, which `slots` must belong to.
inline std::vector<uint64_t> compute_chunk_checksums(const SegmentList& content, DeviceSlots& slots,
                                                     std::span<const size_t> chunk_indices) {
  constexpr size_t kBatchSize = gpu::ChecksumBatch::kMaxRanges;
  std::vector<uint64_t> checksums(chunk_indices.size());
  for (size_t index = 0; index < checksums.size(); ++index) {
    const std::span<std::byte> slot =
        slots.get_slot(index, content.get_chunk_size(chunk_indices[index]));
    slots.get_copier().read(chunk_indices[index] * kChunkSize, slot);
    slots.get_checksums().add_range(slot, checksums[index]);
    if ((index + 1) % kBatchSize == 0 || index + 1 == checksums.size()) slots.compute_checksums();
  }
  return checksums;
}

// Checks that the published chunks which a reader's slices come from are unmodified.
class OriginVerifier {
 public:
  OriginVerifier(const SegmentList& content, const Selection& selection)
      : content_(content), selection_(selection) {}

  // From now on chunks are compared on the GPU, with `checksums`, which has one for each.
  void use_checksums(std::span<const uint64_t> checksums) {
    device_slots_.emplace(content_);
    checksums_ = checksums;
  }

  // Records that this range of the selection has been read.
  void add_range(size_t offset, size_t size) {
    selection_.list_completed_chunks(offset, size, chunk_indices_);
  }
  bool has_pending_chunks() const { return !chunk_indices_.empty(); }

  // Verifies the origins of the slices that those ranges complete. Returns false if one differs, or
  // once `is_cancelled()`.
  template <class Predicate>
  bool verify_chunks(Predicate is_cancelled) {
    std::vector<size_t> indices = std::exchange(chunk_indices_, {});
    std::ranges::sort(indices);
    indices.erase(std::ranges::unique(indices).begin(), indices.end());
    if (device_slots_) {
      return std::ranges::equal(compute_chunk_checksums(content_, *device_slots_, indices), indices,
                                {}, {}, [&](size_t index) { return checksums_[index]; });
    }
    if (!digester_) digester_.emplace(content_);
    return std::ranges::all_of(indices, [&](size_t index) {
      return !is_cancelled() && (*digester_)(index) == selection_.get_published_digest(index);
    });
  }

 private:
  const SegmentList& content_;
  const Selection& selection_;
  std::vector<size_t> chunk_indices_;
  std::optional<ChunkDigester> digester_;
  std::optional<DeviceSlots> device_slots_;
  std::span<const uint64_t> checksums_;
};

}  // namespace allrail::bulk
