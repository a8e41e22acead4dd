#pragma once

#include <numeric>

#include "base/assert.h"
#include "gpu/device.h"

namespace allrail::gpu {

// Computes the checksums of several ranges of GPU memory with one kernel, on the device's internal
// stream. Not thread-safe.
class ChecksumBatch {
 public:
  static constexpr size_t kMaxRanges = ChecksumCall::kMaxRanges;

  explicit ChecksumBatch(std::shared_ptr<Device> device)
      : device_(std::move(device)),
        tile_count_(std::clamp(device_->get_multiprocessor_count() / 16, 1U, 4U)),
        ordered_stream_(device_->create_ordered_stream()),
        partial_sums_(device_->allocate_pinned(kMaxRanges * get_sum_count() * sizeof(uint64_t))) {
    call_.partial_sums =
        reinterpret_cast<uint64_t*>(device_->get_device_pointer(partial_sums_.get()));
  }

  // Stores the checksum of `bytes` in `result` during the next `compute_checksums`.
  void add_range(std::span<const std::byte> bytes, uint64_t& result) {
    ALLRAIL_ASSERT(range_count_ < kMaxRanges);
    call_.ranges[range_count_] = {bytes.data(), bytes.size()};
    results_[range_count_++] = &result;
  }

  void compute_checksums() {
    const unsigned range_count = std::exchange(range_count_, 0);
    if (range_count == 0) return;
    ordered_stream_->launch(device_->get_internal_stream(),
                            {{{KernelId::kChecksum, {tile_count_, range_count}, call_}}});
    device_->synchronize_stream(device_->get_internal_stream());
    const auto* sums = reinterpret_cast<const uint64_t*>(partial_sums_.get());
    for (unsigned index = 0; index < range_count; ++index, sums += get_sum_count())
      *results_[index] = std::reduce(sums, sums + get_sum_count());
  }

 private:
  size_t get_sum_count() const {
    return size_t{tile_count_} * kThreadsPerBlock;
  }  // For each range.

  std::shared_ptr<Device> device_;
  const unsigned tile_count_;
  std::unique_ptr<OrderedStream> ordered_stream_;
  std::shared_ptr<std::byte> partial_sums_;
  ChecksumCall call_{};
  std::array<uint64_t*, kMaxRanges> results_{};
  unsigned range_count_ = 0;
};

}  // namespace allrail::gpu
