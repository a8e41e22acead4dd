// Transfers between two GPUs of one host, which never enter host memory.
//
// The source gathers a chunk into its DeviceSlots, which the reader has mapped, and sends only a
// header. The reader copies the slot to its own DeviceSlots, where the source cannot change it,
// verifies its checksum there, and scatters it. So the source exposes no published memory, and
// revokes a lease by no longer responding, as on any other path.
#pragma once

#include "bulk/segment_list.h"
#include "gpu/checksum_batch.h"

namespace allrail::bulk {

// One chunk of GPU memory for each message slot. Not thread-safe.
class DeviceSlots {
 public:
  static constexpr size_t kSlotCount = Layout::kMessageSlotCount;

  // `segment_list` must be all on its GPU.
  explicit DeviceSlots(const SegmentList& segment_list)
      : memory_(segment_list.get_device()->allocate(kAllocationSize)),
        copier_(segment_list, {memory_.get(), kAllocationSize}, memory_.get()),
        checksums_(segment_list.get_device()) {}

  static size_t get_slot_offset(uint64_t message_index) {
    return message_index % kSlotCount * kChunkSize;
  }
  // The CPU must not access the result.
  std::span<std::byte> get_slot(uint64_t message_index, size_t size) const {
    return {memory_.get() + get_slot_offset(message_index), size};
  }
  StagingCopier& get_copier() { return copier_; }
  gpu::ChecksumBatch& get_checksums() { return checksums_; }
  // Completes the queued copies, and then the queued checksums.
  void compute_checksums() {
    copier_.synchronize();
    checksums_.compute_checksums();
  }

 private:
  // Whole GPU pages, so that exporting it exposes no other allocation.
  static constexpr size_t kAllocationSize = size_t{4} << 20;
  static_assert(kSlotCount * kChunkSize <= kAllocationSize);

  std::shared_ptr<std::byte> memory_;
  StagingCopier copier_;
  gpu::ChecksumBatch checksums_;
};

}  // namespace allrail::bulk
