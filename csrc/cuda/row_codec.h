// One block row encodes or decodes a whole chunk, in its part of the codec buffer in GPU memory.
//
// The codec divides a chunk among the row's blocks differently from ChunkCursor. So each operation
// starts and ends with a barrier across the row, and every thread of the row must call it. Around
// those barriers, the steps treat an encoded or decoded chunk like any other.
#pragma once

#include "cuda/kernel_call.h"
#include "cuda/quantization.h"
#include "cuda/warp_lanes.h"

namespace allrail::gpu {

class RowCodec {
 public:
  // What decode() and encode() return if the call has failed.
  static constexpr uint64_t kFailed = UINT64_MAX;

  ALLRAIL_DEVICE explicit RowCodec(const KernelContext& context) : context_(context) {}

  // A copy of a chunk that is strided, misaligned or computed.
  ALLRAIL_DEVICE std::byte* get_packed_chunk() const { return get_chunk(0); }
  ALLRAIL_DEVICE std::byte* get_encoded_chunk() const { return get_chunk(1); }
  ALLRAIL_DEVICE std::byte* get_decoded_chunk(uint32_t peer_index) const {
    return get_chunk(2 + peer_index);
  }
  ALLRAIL_DEVICE CodecRowState& get_state() const {
    return reinterpret_cast<CodecRowState*>(context_.codec_buffer)[get_block_row()];
  }

  // Fills the encoded chunk. Returns its size, or 0 if `source` should be sent raw. `source` must
  // be padded with zeros to a whole pack.
  ALLRAIL_DEVICE uint64_t encode(const KernelCall& call, const Header& header,
                                 const PackSpan& source) const {
    uint32_t* counter = &get_state().escape_count;
    const uint32_t first_count = load_relaxed_gpu(counter);  // It is never reset.
    if (!synchronize_row(call, true)) return kFailed;
    std::byte* encoded = get_encoded_chunk();
    if (is_lossy(header.encoding)) {
      const QuantizedFormat format = header.get_quantized_format();
      visit_float_format(format.scalar, [&](auto type) {
        quantize_span<decltype(type)>(format, source, encoded);
      });
      return synchronize_row(call, true) ? format.get_encoded_size(source.size()) : kFailed;
    }
    const codec::LosslessLayout layout{header.dtype.scalar, source.size()};
    const uint32_t offset_bias = static_cast<uint32_t>(layout.get_escapes_offset()) - first_count;
    if (get_tile_index() == 0 && get_thread_index() == 0) {
      codec::store_value(encoded, codec::ChunkHeader{static_cast<uint32_t>(source.size()),
                                                     static_cast<uint32_t>(layout.scalar)});
    }
    for_each_group(layout, [&](const auto& group) {
      group.encode(source.data, encoded, [&](uint32_t count) {
        return fetch_add_relaxed_gpu(counter, count) + offset_bias;
      });
    });
    if (!synchronize_row(call, true)) return kFailed;
    const uint32_t size = load_relaxed_gpu(counter) + offset_bias;
    return size <= layout.get_max_encoded_size() ? size : 0;
  }

  // Decodes the chunk of each peer whose entry of CodecRowState::chunk_headers is not zero. Returns
  // those peers' indices as a mask, which has at most 63 bits.
  ALLRAIL_DEVICE uint64_t decode(const KernelCall& call, const std::byte* first_payload) const {
    if (!synchronize_row(call, true)) return kFailed;
    uint64_t decoded_mask = 0;
    bool succeeded = true;
    for (uint32_t index = 0; index + 1 < static_cast<uint32_t>(context_.layout.rank_count);
         ++index) {
      if (get_state().chunk_headers[index] == 0) continue;
      decoded_mask |= uint64_t{1} << index;
      if (decode_chunk(reinterpret_bits<codec::ChunkHeader>(get_state().chunk_headers[index]),
                       first_payload + size_t{index} * context_.peer_buffer_size,
                       get_decoded_chunk(index)))
        continue;
      succeeded = call.report_fault(Fault::Kind::kCorruptChunk, [&](Fault& fault) {
        fault.peer = static_cast<int>(index) + (static_cast<int>(index) < context_.rank ? 0 : 1);
      });
    }
    return synchronize_row(call, succeeded) ? decoded_mask : kFailed;
  }

  // Returns false in at least one thread if the chunk is corrupt.
  ALLRAIL_DEVICE bool decode_chunk(codec::ChunkHeader header, const std::byte* encoded,
                                   std::byte* decoded) const {
    if (!codec::is_valid_header(header, context_.layout.max_chunk_size, header.raw_size))
      return false;
    bool is_intact = true;
    for_each_group(
        {static_cast<ScalarType>(header.scalar), header.raw_size},
        [&](const auto& group) { is_intact &= group.decode(encoded, header.raw_size, decoded); });
    return is_intact;
  }

  // Returns false if `succeeded` is false in any thread of the block, or if the call has failed.
  ALLRAIL_DEVICE bool synchronize_row(const KernelCall& call, bool succeeded) const {
    if (!sync_threads_and(succeeded)) return false;
    if (get_tile_count() == 1) return true;
    CodecRowState& state = get_state();
    uint64_t generation = 0;
    if (get_thread_index() == 0) {
      generation = load_acquire_gpu(&state.barrier_generation) + 1;
      if (fetch_add_acq_rel_gpu(&state.barrier_arrivals, 1) == get_tile_count() - 1) {
        store_relaxed_gpu(&state.barrier_arrivals, 0);
        store_release_gpu(&state.barrier_generation, generation);
      }
    }
    return call.wait_for_block_flag(&state.barrier_generation, generation);
  }

 private:
  ALLRAIL_DEVICE std::byte* get_chunk(uint32_t index) const {
    return context_.codec_buffer + get_codec_chunk_offset(context_.layout, get_block_row(), index);
  }

  // Assigns the groups to the row's warps. A partial last group overlaps the one before it, so one
  // warp runs both.
  template <class Visit>
  static ALLRAIL_DEVICE void for_each_group(codec::LosslessLayout layout, Visit visit) {
    codec::visit_scalar_type(layout.scalar, [&](auto type) {
      const GridStrideRange range = GridStrideRange::for_block_row();
      const auto whole_count = static_cast<uint32_t>(layout.raw_size / layout.get_group_bytes());
      for (uint32_t group = range.first_pack_index / kWarpThreads; group < whole_count;
           group += range.pack_stride / kWarpThreads) {
        const size_t end = group + 1 == whole_count ? layout.get_group_count() : group + 1;
        ALLRAIL_NO_UNROLL
        for (size_t index = group; index < end; ++index) {
          visit(codec::LosslessGroup<WarpLanes, decltype(type)::value>(layout.raw_size, index));
          sync_warp();
        }
      }
    });
  }

  const KernelContext& context_;
};

// Not inlined, so that all algorithms share one copy, and their raw paths keep their registers.
ALLRAIL_NOINLINE uint64_t encode_chunk(const KernelContext& context, KernelCall call,
                                       const Header& header, PackSpan source) {
  return RowCodec(context).encode(call, header, source);
}

ALLRAIL_NOINLINE uint64_t decode_chunks(const KernelContext& context, KernelCall call,
                                        const std::byte* first_payload) {
  return RowCodec(context).decode(call, first_payload);
}

// The address of a chunk that the codec can read in place, or else null.
ALLRAIL_DEVICE std::byte* get_aligned_data(const PackSpan& chunk) { return chunk.data; }
ALLRAIL_DEVICE std::byte* get_aligned_data(const ArraySlice& chunk) {
  return is_aligned_pack(chunk, 0) && chunk.size() % kPackBytes == 0 ? chunk.get_contiguous_data()
                                                                     : nullptr;
}
template <class Bytes>
ALLRAIL_DEVICE std::byte* get_aligned_data(const Bytes& /*chunk*/) {
  return nullptr;
}

}  // namespace allrail::gpu
