#include "bulk/segment_list.h"

#include <unistd.h>

#include "array/reduce.h"
#include "base/assert.h"
#include "bulk/digest.h"

namespace allrail::bulk {
namespace {

void transfer_file_bytes(int fd, size_t position, std::span<std::byte> bytes, bool is_write) {
  while (!bytes.empty()) {
    const auto offset = static_cast<off_t>(position);
    const ssize_t byte_count = is_write ? ::pwrite(fd, bytes.data(), bytes.size(), offset)
                                        : ::pread(fd, bytes.data(), bytes.size(), offset);
    if (byte_count == 0) {
      throw Error({.message = concat("unexpected end of file at offset ", position,
                                     ": the file was truncated after it was published")});
    }
    if (byte_count < 0 && errno == EINTR) continue;
    position += static_cast<size_t>(
        check_syscall(byte_count, is_write ? "writing a file" : "reading a file"));
    bytes = bytes.subspan(static_cast<size_t>(byte_count));
  }
}

}  // namespace

uint64_t compute_digest(const std::byte* bytes, size_t size, InterleavedCopy copy) {
#ifdef __x86_64__
  static const std::string_view instruction_set = get_instruction_sets().front().name;
  if (instruction_set == "avx512") return compute_avx512_digest(bytes, size, copy);
  if (instruction_set == "avx2") return compute_avx2_digest(bytes, size, copy);
#endif
  return compute_baseline_digest(bytes, size, copy);
}

void SegmentList::add_array(const Array& array, ptrdiff_t block_stride) {
  ALLRAIL_ASSERT(device_ || !array.stream);
  const ArrayBlocks array_blocks(array);
  if (array_blocks[0].size() == 0) return;
  if (array_blocks[0].get_contiguous_data() == nullptr && block_stride != 0)
    throw_argument_error(
        "each segment of a block must be contiguous; got a strided one, block_stride=",
        block_stride);
  segments_.push_back({size_, array_blocks[0].size(), array.data, block_stride,
                       array.stream.has_value(),
                       array_blocks[0].get_contiguous_data() == nullptr
                           ? std::make_unique<ArrayBlocks>(array_blocks)
                           : nullptr,
                       StridedLayout(array).get_run_bytes()});
  size_ += array_blocks[0].size();
}

void SegmentList::add_file(int fd, size_t offset, const Array& array) {
  has_files_ = true;
  if (array.size_bytes() == 0) return;
  segments_.push_back({.start = size_,
                       .size = array.size_bytes(),
                       .fd = fd,
                       .file_offset = offset,
                       .file_layout = std::make_unique<StridedLayout>(array)});
  size_ += array.size_bytes();
}

void SegmentList::start_section(size_t section_index) {
  if (section_index + 1 < section_starts_.size())
    throw_argument_error("section_index=", section_index, " is before the current section");
  section_starts_.resize(section_index + 1, size_);
}

template <class Visitor>
void SegmentList::for_each_segment(size_t offset, size_t size, Visitor visitor) const {
  auto next = std::ranges::upper_bound(segments_, offset, {}, &Segment::start);
  for (size_t done_bytes = 0; done_bytes < size; ++next) {
    const Segment& segment = next[-1];
    const size_t segment_offset = offset + done_bytes - segment.start;
    const size_t part_size = std::min(segment.size - segment_offset, size - done_bytes);
    visitor(segment, segment_offset, done_bytes, part_size);
    done_bytes += part_size;
  }
}

std::byte* SegmentList::find_host_address(size_t offset, size_t size) const {
  if (size == 0) return nullptr;
  const Segment& segment = get_segment(offset);
  const bool is_contiguous_on_host = segment.fd < 0 && !segment.on_gpu && !segment.strided;
  return is_contiguous_on_host && offset + size <= segment.start + segment.size
             ? segment.data + (offset - segment.start)
             : nullptr;
}

std::vector<SegmentList::Run> SegmentList::list_contiguous_segments() const {
  std::vector<Run> runs;
  for (const Segment& segment : segments_) {
    if (segment.fd < 0 && !segment.strided)
      runs.push_back({segment.start, segment.size, segment.data, segment.on_gpu});
  }
  return runs;
}

bool SegmentList::visit_runs(size_t offset, size_t size,
                             const std::function<bool(const Run&)>& visit) const {
  bool is_complete = true;
  for_each_segment(
      offset, size,
      [&](const Segment& segment, size_t segment_offset, size_t /*done_bytes*/, size_t part_size) {
        is_complete &= segment.fd < 0;
        for (const size_t end = segment_offset + part_size; is_complete && segment_offset < end;) {
          const size_t run_size = std::min(end - segment_offset,
                                           segment.run_bytes - segment_offset % segment.run_bytes);
          is_complete = visit({segment.start + segment_offset, run_size,
                               segment.strided ? (*segment.strided)[0].get_address(segment_offset)
                                               : segment.data + segment_offset,
                               segment.on_gpu});
          segment_offset += run_size;
        }
      });
  return is_complete;
}

uint64_t ChunkDigester::operator()(size_t chunk_index) {
  const std::span<const std::byte> bytes = read_chunk(chunk_index);
  return compute_digest(bytes.data(), bytes.size());
}

std::span<const std::byte> ChunkDigester::read_chunk(size_t chunk_index) {
  const size_t size = segment_list_.get_chunk_size(chunk_index);
  const std::byte* bytes = segment_list_.find_host_address(chunk_index * kChunkSize, size);
  if (bytes == nullptr) {
    copier_.read(chunk_index * kChunkSize, {staging_buffer_.data(), size});
    copier_.synchronize();
    bytes = staging_buffer_.data();
  }
  return {bytes, size};
}

// The pull faults in the pages of a newly allocated model. With small pages, those faults would
// take longer than the transfer.
void SegmentList::prepare_for_writes() const {
  constexpr size_t kHugePageSize = size_t{2} << 20;
  for (const Segment& segment : segments_) {
    if (segment.size >= kHugePageSize && segment.fd < 0 && !segment.on_gpu && !segment.strided)
      advise_huge_pages({segment.data, segment.size});
  }
}

StagingCopier::StagingCopier(const SegmentList& segment_list, MemorySpan staging_buffer,
                             bool is_pinned)
    : segment_list_(segment_list), staging_buffer_(std::move(staging_buffer)) {
  if (segment_list.device_)
    gpu_copier_.emplace(segment_list.device_,
                        std::span(staging_buffer_.data(), staging_buffer_.size), is_pinned);
}

std::shared_ptr<Memory> StagingCopier::allocate_staging_buffer(const SegmentList& segment_list,
                                                               size_t size) {
  return segment_list.device_ ? gpu::allocate_pinned_arena(*segment_list.device_, size, false)
                              : std::make_shared<Memory>(size, false);
}

void StagingCopier::copy_range(size_t offset, std::span<std::byte> bytes, BlockList blocks,
                               bool is_write) {
  const size_t section_start = segment_list_.get_section_start(blocks.section_index);
  const size_t section_size = segment_list_.get_section_size(blocks.section_index);
  ALLRAIL_ASSERT(bytes.empty() || offset + bytes.size() <=
                                      std::max<size_t>(blocks.indices.size(), 1) * section_size);
  while (!bytes.empty()) {
    const ptrdiff_t block_index =
        blocks.indices.empty() ? 0 : blocks.indices[offset / section_size];
    const size_t offset_in_section = offset % section_size;
    const size_t size = std::min(bytes.size(), section_size - offset_in_section);
    segment_list_.for_each_segment(section_start + offset_in_section, size,
                                   [&](const SegmentList::Segment& segment, size_t segment_offset,
                                       size_t done_bytes, size_t part_size) {
                                     copy_range(segment, block_index, segment_offset,
                                                bytes.subspan(done_bytes, part_size), is_write);
                                   });
    offset += size;
    bytes = bytes.subspan(size);
  }
}

void StagingCopier::copy_range(const SegmentList::Segment& segment, ptrdiff_t block_index,
                               size_t segment_offset, std::span<std::byte> bytes, bool is_write) {
  if (segment.fd >= 0) {
    const StridedLayout& layout = *segment.file_layout;
    for (size_t done_bytes = 0, size = 0; done_bytes < bytes.size(); done_bytes += size) {
      size =
          std::min(bytes.size() - done_bytes,
                   layout.get_run_bytes() - (segment_offset + done_bytes) % layout.get_run_bytes());
      transfer_file_bytes(segment.fd,
                          segment.file_offset + static_cast<size_t>(layout.compute_offset(
                                                    segment_offset + done_bytes)),
                          bytes.subspan(done_bytes, size), is_write);
    }
    return;
  }
  if (segment.strided) {
    if (segment.on_gpu)
      return gpu_copier_->copy_strided(*segment.strided, segment_offset, bytes, is_write);
    const ArraySlice array_slice = (*segment.strided)[0].slice(segment_offset, bytes.size());
    return is_write ? array_slice.copy_from(bytes.data()) : array_slice.copy_to(bytes.data());
  }
  std::byte* address = segment.data + block_index * segment.block_stride + segment_offset;
  if (segment.on_gpu) return gpu_copier_->copy(address, bytes, is_write);
  std::byte* destination = is_write ? address : bytes.data();
  const std::byte* source = is_write ? bytes.data() : address;
  copy_bytes(destination, source, bytes.size(),
             is_write ? CopyMode::kNonTemporal : CopyMode::kPlain);
}

}  // namespace allrail::bulk
