#pragma once

#include "gpu/device.h"

namespace allrail::gpu {

// Copies between GPU memory and a window of host memory, for pulls and KV blocks. Copies are
// asynchronous and complete only after synchronize(). Not thread-safe.
class WindowCopier {
 public:
  // With `is_pinned`, the caller keeps `window` pinned.
  WindowCopier(std::shared_ptr<Device> device, std::span<std::byte> window, bool is_pinned)
      : device_(std::move(device)),
        window_(window),
        registration_(is_pinned ? nullptr : device_->register_host_memory(window)),
        window_device_pointer_(device_->get_device_pointer(window.data())),
        ordered_stream_(device_->create_ordered_stream()) {}
  // For a window that is the CPU's mapping of the GPU memory at `device_address`.
  WindowCopier(std::shared_ptr<Device> device, std::span<std::byte> window,
               std::byte* device_address)
      : device_(std::move(device)),
        window_(window),
        window_device_pointer_(device_address),
        is_window_on_gpu_(true),
        ordered_stream_(device_->create_ordered_stream()) {}
  WindowCopier(const WindowCopier&) = delete;
  WindowCopier& operator=(const WindowCopier&) = delete;

  ~WindowCopier() {
    try {
      synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed context runs no copies.
    }
  }

  // `bytes` must be inside the window. It is the source if `to_gpu`, and otherwise the target.
  void copy(std::byte* gpu_address, std::span<std::byte> bytes, bool to_gpu) {
    has_pending_copies_ = true;
    std::byte* window_address = get_device_pointer(bytes);
    const size_t address_bits =
        reinterpret_cast<uintptr_t>(gpu_address) | reinterpret_cast<uintptr_t>(window_address);
    const bool is_aligned = address_bits % kPackBytes == 0;
    if (bytes.size() > (is_aligned ? kMaxKernelBytes : kMaxUnalignedBytes)) {
      std::byte* address = is_window_on_gpu_ ? window_address : bytes.data();
      return device_->enqueue_copy(to_gpu ? gpu_address : address, to_gpu ? address : gpu_address,
                                   bytes.size());
    }
    std::byte* target = to_gpu ? gpu_address : window_address;
    const std::byte* source = to_gpu ? window_address : gpu_address;
    for (size_t offset = 0; offset < bytes.size(); offset += kMaxSegmentBytes)
      add_segment(
          {target + offset, source + offset, std::min(kMaxSegmentBytes, bytes.size() - offset)});
  }

  // `offset` counts the bytes of `array` in row-major order.
  void copy_strided(const ArrayBlocks& array, size_t offset, std::span<std::byte> bytes,
                    bool to_gpu) {
    has_pending_copies_ = true;
    const ArrayBlocks window_array(
        Array::make_flat(get_device_pointer(bytes), bytes.size(), {"uint8", 1}));
    const PackCall call = to_gpu ? PackCall{window_array, array, bytes.size(), 0, offset}
                                 : PackCall{array, window_array, bytes.size(), offset, 0};
    ordered_stream_->launch(device_->get_internal_stream(),
                            {{{KernelId::kPack, {get_tile_limit()}, call}}});
  }

  void synchronize() {
    launch_batch();
    if (std::exchange(has_pending_copies_, false))
      device_->synchronize_stream(device_->get_internal_stream());
  }

 private:
  using Segment = CopySegmentsCall::Segment;

  // All copies between two calls of `synchronize` are one kernel, except whole chunks, which the
  // copy engines move without occupying a multiprocessor, and large unaligned ones.
  static constexpr size_t kMaxKernelBytes = Layout::kBulkChunkSize - 1;
  static constexpr size_t kMaxUnalignedBytes = size_t{4} << 10;
  // Larger copies are split, so that every warp has work.
  static constexpr size_t kMaxSegmentBytes = size_t{8} << 10;
  // Enough for a batch of eight chunks in segments of 128 bytes.
  static constexpr size_t kMaxSegmentCount = size_t{16} << 10;

  unsigned get_tile_limit() const { return std::min(device_->get_multiprocessor_count(), 32U); }

  std::byte* get_device_pointer(std::span<std::byte> bytes) const {
    return window_device_pointer_ + (bytes.data() - window_.data());
  }

  void add_segment(const Segment& segment) {
    if (!segments_) segments_ = device_->allocate_pinned(kMaxSegmentCount * sizeof(Segment));
    if (segment_count_ == kMaxSegmentCount) synchronize();
    reinterpret_cast<Segment*>(segments_.get())[segment_count_++] = segment;
    has_pending_copies_ = true;
  }

  // The kernel reads `segments_`, so the stream must be synchronized before the next is added.
  void launch_batch() {
    constexpr size_t kSegmentsPerBlock = kThreadsPerBlock / CopySegmentsCall::kThreadsPerSegment;
    if (segment_count_ == 0) return;
    const CopySegmentsCall call{
        reinterpret_cast<const Segment*>(device_->get_device_pointer(segments_.get())),
        std::exchange(segment_count_, 0)};
    const auto tile_count =
        static_cast<unsigned>((call.count + kSegmentsPerBlock - 1) / kSegmentsPerBlock);
    ordered_stream_->launch(
        device_->get_internal_stream(),
        {{{KernelId::kCopySegments, {std::min(tile_count, get_tile_limit())}, call}}});
  }

  std::shared_ptr<Device> device_;
  std::span<std::byte> window_;
  std::shared_ptr<void> registration_;
  std::byte* window_device_pointer_;
  bool is_window_on_gpu_ = false;
  std::unique_ptr<OrderedStream> ordered_stream_;
  std::shared_ptr<std::byte> segments_;
  size_t segment_count_ = 0;
  bool has_pending_copies_ = false;
};

}  // namespace allrail::gpu
