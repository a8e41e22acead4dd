// Array loads and stores, one BytePack per thread at a time. Slots are aligned and padded to a
// whole BytePack, so only accesses to the array need to handle misalignment and partial packs.
#pragma once

#include <cstring>

#include "cuda/primitives.h"
#include "gpu/shared.h"

namespace allrail::gpu {

static_assert(sizeof(BytePack) == kPackBytes);

template <class To, class From>
ALLRAIL_DEVICE To reinterpret_bits(const From& source) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &source, sizeof result);
  return result;
}

// The BytePacks of an array that one thread processes in a grid-stride loop.
struct GridStrideRange {
  static ALLRAIL_DEVICE GridStrideRange for_block_row() {
    return {get_tile_index() * get_thread_count() + get_thread_index(),
            get_tile_count() * get_thread_count()};
  }
  static ALLRAIL_DEVICE GridStrideRange for_block() {
    return {get_thread_index(), get_thread_count()};
  }

  template <class Offset, class Visit>
  ALLRAIL_DEVICE void for_each_offset(Offset size, Visit visit) const {
    constexpr Offset kOffsetStep = kPackBytes;
    for (Offset offset = first_pack_index * kOffsetStep; offset < size;
         offset += pack_stride * kOffsetStep)
      visit(offset);
  }

  // Calls write(offset, read(offset)) with several reads in flight, since each may cross the bus.
  template <class Read, class Write>
  ALLRAIL_DEVICE void copy(size_t size, Read read, Write write) const {
    constexpr size_t kReadsInFlight = 4;
    const size_t stride_bytes = pack_stride * kPackBytes;
    for (size_t offset = first_pack_index * kPackBytes; offset < size;
         offset += kReadsInFlight * stride_bytes) {
      std::array<BytePack, kReadsInFlight> packs{};
      ALLRAIL_UNROLL
      for (size_t i = 0; i < kReadsInFlight; ++i) {
        if (offset + i * stride_bytes < size) packs[i] = read(offset + i * stride_bytes);
      }
      ALLRAIL_UNROLL
      for (size_t i = 0; i < kReadsInFlight; ++i) {
        if (offset + i * stride_bytes < size) write(offset + i * stride_bytes, packs[i]);
      }
    }
  }

  unsigned first_pack_index;
  unsigned pack_stride;
};

// A thread's position in its block row's chunk. The chunk is split into segments, assigned
// round-robin to the row's blocks, and a segment's packs are assigned round-robin to the block's
// threads. Every chunk is split identically, so a thread may overwrite data that it has staged
// without a barrier.
class ChunkCursor {
 public:
  // A segment is one RMSNorm row if `row_bytes` is nonzero, and otherwise one BytePack per thread.
  // Offsets start at `chunk_start`.
  ALLRAIL_DEVICE explicit ChunkCursor(uint32_t row_bytes, uint32_t chunk_start = 0)
      : segment_bytes_(row_bytes != 0 ? row_bytes : get_thread_count() * kOffsetStep),
        segment_start_(get_thread_index() * kOffsetStep < segment_bytes_
                           ? chunk_start + get_tile_index() * segment_bytes_
                           : kOutOfRangeOffset),
        offset_in_segment_(get_thread_index() * kOffsetStep) {}

  ALLRAIL_DEVICE uint32_t get_offset() const { return segment_start_ + offset_in_segment_; }

  ALLRAIL_DEVICE void advance() {
    offset_in_segment_ += get_thread_count() * kOffsetStep;
    if (offset_in_segment_ < segment_bytes_) return;
    offset_in_segment_ = get_thread_index() * kOffsetStep;
    segment_start_ += get_tile_count() * segment_bytes_;
  }

  template <class Visit>
  ALLRAIL_DEVICE void for_each_pack(size_t chunk_end, Visit visit) const {
    const auto end = static_cast<uint32_t>(chunk_end);
    ALLRAIL_NO_UNROLL
    for (ChunkCursor cursor = *this; cursor.get_offset() < end; cursor.advance())
      visit(cursor.get_offset());
  }

 private:
  static constexpr uint32_t kOffsetStep = kPackBytes;
  static constexpr uint32_t kOutOfRangeOffset = 1U << 30;

  uint32_t segment_bytes_;
  uint32_t segment_start_;
  uint32_t offset_in_segment_;
};

ALLRAIL_DEVICE void store(std::byte* target, BytePack pack) {
  *reinterpret_cast<BytePack*>(target) = pack;
}

ALLRAIL_DEVICE BytePack load(const PackSpan& source, size_t offset) {
  return *reinterpret_cast<const BytePack*>(source.data + offset);
}

ALLRAIL_DEVICE void store(const PackSpan& target, size_t offset, BytePack pack) {
  store(target.data + offset, pack);
}

// Loads or stores a BytePack that is strided, partial or misaligned.
ALLRAIL_NOINLINE BytePack access_strided_pack(ArraySlice slice, size_t offset, BytePack pack,
                                              bool is_store) {
  const size_t size = slice.size() - offset < kPackBytes ? slice.size() - offset : kPackBytes;
  const size_t alignment = slice.get_alignment(kPackBytes);
  if (size == kPackBytes && alignment == kPackBytes) {
    auto* aligned_pack = reinterpret_cast<BytePack*>(slice.get_address(offset));
    return is_store ? *aligned_pack = pack : *aligned_pack;
  }
  auto bytes = reinterpret_bits<std::array<std::byte, kPackBytes>>(pack);
  std::byte* address = nullptr;
  for (size_t i = 0; i < size; ++i, ++address) {
    if ((i & (alignment - 1)) == 0) address = slice.get_address(offset + i);
    if (is_store) {
      *address = bytes[i];
    } else {
      bytes[i] = *address;
    }
  }
  return reinterpret_bits<BytePack>(bytes);
}

ALLRAIL_DEVICE bool is_aligned_pack(const ArraySlice& slice, size_t offset) {
  return slice.get_contiguous_data() != nullptr && slice.get_alignment(kPackBytes) == kPackBytes &&
         offset + kPackBytes <= slice.size();
}

ALLRAIL_DEVICE BytePack load(const ArraySlice& source, size_t offset) {
  if (is_aligned_pack(source, offset))
    return *reinterpret_cast<const BytePack*>(source.get_contiguous_data() + offset);
  return access_strided_pack(source, offset, {}, false);
}

ALLRAIL_DEVICE void store(const ArraySlice& target, size_t offset, BytePack pack) {
  if (is_aligned_pack(target, offset)) return store(target.get_contiguous_data() + offset, pack);
  access_strided_pack(target, offset, pack, true);
}

// Every bit set, which is NaN in each floating-point type.
ALLRAIL_DEVICE BytePack make_all_ones() { return {~0U, ~0U, ~0U, ~0U}; }

// Fills `out` with all-ones bytes. The calling block writes the whole array.
template <class Bytes>
ALLRAIL_DEVICE void poison_output(const Bytes& out) {
  GridStrideRange::for_block().for_each_offset(
      out.size(), [&](size_t offset) { store(out, offset, make_all_ones()); });
}

}  // namespace allrail::gpu
