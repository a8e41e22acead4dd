#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "array/array.h"
#include "base/clock.h"
#include "base/memory.h"
#include "gpu/window_copier.h"
#include "link/region.h"

namespace allrail::bulk {

// The unit of requests, digests and resumption, in bytes. It is the same on every transport.
constexpr size_t kChunkSize = Layout::kBulkChunkSize;

// A scatter-gather list of memory and file segments, addressed as one byte range: the source or
// target of a pull. It does not own the segments. Once it is built, any number of threads may use
// it, each through its own StagingCopier.
class SegmentList {
 public:
  // Contiguous memory that holds the list's bytes from offset `start` on.
  struct Run {
    bool contains(const std::byte* address, size_t byte_count) const {
      return is_within_bounds(
          reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data), byte_count,
          size);
    }

    size_t start;
    size_t size;
    std::byte* data;
    bool on_gpu;
  };

  // `device` is the GPU of the segments that are in GPU memory. It may be null if there are none.
  explicit SegmentList(std::shared_ptr<gpu::Device> device) : device_(std::move(device)) {}

  // Appends the bytes of `array` in row-major order. For a KV cache, `array` is part of block 0,
  // and `block_stride` is the distance in bytes from one block to the next.
  void add_array(const Array& array, ptrdiff_t block_stride = 0);
  // Appends file bytes that have the shape and strides of `array` and start at `offset`.
  void add_file(int fd, size_t offset, const Array& array);
  // For a KV cache whose layers do not all share one block table: later segments belong to section
  // `section_index`, which must not decrease. A list starts in section 0.
  void start_section(size_t section_index);

  size_t size() const { return size_; }
  // The offset of a section in a block, or the block's size if there is no such section.
  size_t get_section_start(size_t section_index) const {
    return section_index < section_starts_.size() ? section_starts_[section_index] : size_;
  }
  size_t get_section_size(size_t section_index) const {
    return get_section_start(section_index + 1) - get_section_start(section_index);
  }
  size_t get_chunk_count() const { return (size_ + kChunkSize - 1) / kChunkSize; }
  size_t get_chunk_size(size_t chunk_index) const {
    return std::min(kChunkSize, size_ - chunk_index * kChunkSize);
  }

  const std::shared_ptr<gpu::Device>& get_device() const { return device_; }
  // Whether every segment is in the memory of that GPU.
  bool is_on_gpu(int gpu_index) const {
    return device_ && device_->get_index() == gpu_index &&
           std::ranges::all_of(segments_, &Segment::on_gpu);
  }
  bool is_on_gpu() const { return device_ && is_on_gpu(device_->get_index()); }
  bool has_files() const { return has_files_; }
  // The offset at which the segment that contains byte `offset` starts.
  size_t get_segment_start(size_t offset) const { return get_segment(offset).start; }
  // Returns null unless the range lies within one contiguous segment of host memory.
  std::byte* find_host_address(size_t offset, size_t size) const;
  // Omits files and strided segments.
  std::vector<Run> list_contiguous_segments() const;
  // Calls `visit` for each run of the range, in order. Returns false as soon as `visit` does, or if
  // the range includes a file.
  bool visit_runs(size_t offset, size_t size, const std::function<bool(const Run&)>& visit) const;
  // Requests huge pages for large host segments. Call it before writing the whole list.
  void prepare_for_writes() const;

 private:
  friend class StagingCopier;

  struct Segment {
    size_t start;
    size_t size;
    std::byte* data = nullptr;
    ptrdiff_t block_stride = 0;
    bool on_gpu = false;
    std::unique_ptr<ArrayBlocks> strided{};
    size_t run_bytes = 0;  // The length of its contiguous runs in memory.
    int fd = -1;
    size_t file_offset = 0;
    std::unique_ptr<StridedLayout> file_layout{};
  };

  const Segment& get_segment(size_t offset) const {
    return std::ranges::upper_bound(segments_, offset, {}, &Segment::start)[-1];
  }
  // Calls visitor(segment, offset in the segment, offset in the range, size) for each segment that
  // overlaps [offset, offset + size).
  template <class Visitor>
  void for_each_segment(size_t offset, size_t size, Visitor visitor) const;

  std::shared_ptr<gpu::Device> device_;
  std::vector<Segment> segments_;
  std::vector<size_t> section_starts_{0};
  size_t size_ = 0;
  bool has_files_ = false;
};

// For a SegmentList that describes block 0 of a KV cache: the byte range to copy is one section of
// each of these blocks, concatenated.
struct BlockList {
  std::span<const uint32_t> indices{};
  size_t section_index = 0;
};

// Copies between a SegmentList and a staging buffer in host memory, which it pins if the list has a
// GPU. Not thread-safe. Copies are complete only after `synchronize`.
class StagingCopier {
 public:
  // Memory can be pinned only once, so `is_pinned` must be set if another copier has the same
  // buffer. That copier must outlive this one.
  StagingCopier(const SegmentList& segment_list, MemorySpan staging_buffer, bool is_pinned = false);
  // For a list that is all on the GPU, and a staging buffer that maps GPU memory at
  // `device_address`.
  StagingCopier(const SegmentList& segment_list, std::span<std::byte> mapping,
                std::byte* device_address)
      : segment_list_(segment_list),
        gpu_copier_(std::in_place, segment_list.device_, mapping, device_address) {}
  StagingCopier(const StagingCopier&) = delete;
  StagingCopier& operator=(const StagingCopier&) = delete;

  // Allocates a staging buffer that the copier need not pin, because unpinning waits for the GPU.
  static std::shared_ptr<Memory> allocate_staging_buffer(const SegmentList& segment_list,
                                                         size_t size);
  // How many copies to queue before each `synchronize`, which is slow only on a GPU.
  size_t get_batch_size() const { return gpu_copier_ ? Layout::kMessageSlotCount / 2 : 1; }
  void read(size_t offset, std::span<std::byte> destination, BlockList blocks = {}) {
    copy_range(offset, destination, blocks, false);
  }
  void write(size_t offset, std::span<std::byte> source, BlockList blocks = {}) {
    copy_range(offset, source, blocks, true);
  }
  void synchronize() {
    if (gpu_copier_) gpu_copier_->synchronize();
  }

 private:
  void copy_range(size_t offset, std::span<std::byte> bytes, BlockList blocks, bool is_write);
  void copy_range(const SegmentList::Segment& segment, ptrdiff_t block_index, size_t segment_offset,
                  std::span<std::byte> bytes, bool is_write);

  const SegmentList& segment_list_;
  MemorySpan staging_buffer_;
  std::optional<gpu::WindowCopier> gpu_copier_;
};

// Computes the digest of the current bytes of a SegmentList's chunk.
class ChunkDigester {
 public:
  explicit ChunkDigester(const SegmentList& segment_list)
      : segment_list_(segment_list),
        staging_buffer_{StagingCopier::allocate_staging_buffer(segment_list, kChunkSize), 0,
                        kChunkSize},
        copier_(segment_list, staging_buffer_) {}

  uint64_t operator()(size_t chunk_index);
  // The result is valid until the next call.
  std::span<const std::byte> read_chunk(size_t chunk_index);

 private:
  const SegmentList& segment_list_;
  MemorySpan staging_buffer_;
  StagingCopier copier_;
};

}  // namespace allrail::bulk
