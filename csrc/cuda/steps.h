// Runs an algorithm's steps in one block. The protocol is the same as in StepProtocol on the CPU.
//
// Block row r of R runs steps r, r + R, ... For each step it stages, signals, waits and consumes. R
// divides the window W, so a row consumes step k - W before it sends step k, as the protocol
// requires. Rows advance independently, so staging, transmission and reduction overlap.
//
// Staging is throttled so that chunks reach host memory in order. The bus then carries one step's
// reads concurrently with a later step's writes, and the proxy can post the first chunk early.
//
// If all peers are proxied, each block sets its own flag in the step's descriptor. Otherwise the
// last block of a row to stage its tile sets all flags, including those in the direct peers' recv
// buffers. The last threads of a row's last block are its metadata threads: they write and check
// headers, write sizes and poll the peers' flags. The row's other blocks wait for them on a flag in
// GPU memory.
#pragma once

#include "cuda/row_codec.h"

namespace allrail::gpu {

// Without `kHasCodec`, no chunk may be encoded. Such a kernel needs fewer registers.
template <class Reduction, bool kHasCodec = false>
class BlockSteps {
 public:
  ALLRAIL_DEVICE BlockSteps(const KernelContext& context, const KernelCall& kernel_call,
                            const Header& header, const ChunkCursor& cursor)
      : context_(context), kernel_call_(kernel_call), header_(header), cursor_(cursor) {}

  // Returns false if the call has failed; other threads may still return true. `kOneStep` requires
  // one block row per step, and saves the registers that the loop needs. The whole block calls
  // epilogue(step) after consuming each step.
  template <bool kOneStep = false, class Algorithm, class Epilogue>
  ALLRAIL_DEVICE bool run(const Algorithm& algorithm, Epilogue epilogue) {
    is_two_shot_ = std::is_same_v<Algorithm, TwoShotReduce>;
    is_lossless_ = kHasCodec && get_max_bytes_sent(algorithm, context_.layout.rank_count) >=
                                    context_.min_lossless_bytes;
    for (step_ = get_block_row(); step_ < algorithm.get_step_count();
         step_ += get_block_row_count()) {
      slot_offset_ =
          static_cast<uint32_t>(context_.layout.get_step_slot_offset(get_flag_value() - 1));
      const size_t prerequisite = algorithm.get_prerequisite_count(step_);
      if (prerequisite != 0 && !wait_for_step(context_.state->consumed_flags, prerequisite - 1))
        return false;
      if (step_ >= kMinStagingSteps && !throttle_staging(algorithm.chunks.size)) return false;
      write_step_metadata(algorithm.get_step_count());
      algorithm.send_step(*this, step_);
      if (!sync_threads_and(succeeded_)) return false;
      if (get_thread_index() == 0) signal_staged();
      if (!wait_for_peers()) return false;
      if (step_ == 0) succeeded_ = check_headers();
      if (is_lossless_ && !decode_received()) return false;
      algorithm.consume_step(*this, step_);
      epilogue(step_);
      if constexpr (Algorithm::kHasPrerequisites) {
        if (!sync_threads_and(succeeded_)) return false;
        if (get_thread_index() == 0)
          store_release_gpu(get_block_flag(context_.state->consumed_flags, step_),
                            get_flag_value());
      }
      if (kOneStep) break;
    }
    return succeeded_;
  }

  ALLRAIL_DEVICE int get_rank() const { return context_.rank; }

  template <class Visit>
  ALLRAIL_DEVICE void for_each_peer(Visit visit) const {
    for_each_rank_in(context_.direct_peers | context_.proxied_peers, visit);
  }

  template <class Bytes>
  ALLRAIL_DEVICE void send_to(int peer, const Bytes& chunk, SourceLifetime /*source*/) {
    const PackSpan encoded = encode(chunk, make_rank_mask(peer));
    std::byte* payload = get_staging_slot(peer) + Layout::kPayloadOffset;
    for_each_sent_pack(chunk, encoded,
                       [&](uint32_t offset, BytePack pack) { store(payload + offset, pack); });
    if (get_metadata_thread_index() == static_cast<unsigned>(peer) % get_thread_count())
      record_sent_chunk(peer, chunk.size(), encoded.size());
  }

  template <class Bytes>
  ALLRAIL_DEVICE void send_to_all(const Bytes& chunk, SourceLifetime /*source*/) {
    const PackSpan encoded = encode(chunk, context_.proxied_peers);
    const RankSet buffer_peers =
        context_.direct_peers | (context_.proxied_peers & (~context_.proxied_peers + 1));
    for_each_sent_pack(chunk, encoded, [&](uint32_t offset, BytePack pack) {
      for_each_rank_in(buffer_peers, [&](int peer) {
        store(get_staging_slot(peer) + Layout::kPayloadOffset + offset, pack);
      });
    });
    for (unsigned peer = get_metadata_thread_index(); peer < get_rank_count();
         peer += get_thread_count()) {
      if (static_cast<int>(peer) != get_rank())
        record_sent_chunk(static_cast<int>(peer), chunk.size(), encoded.size());
    }
    if (get_metadata_thread_index() == 0 && context_.proxied_peers != 0)
      get_descriptor().is_payload_shared = true;
    if (!is_quantized() || !is_two_shot_) return;
    for_each_chunk_pack(chunk, [&](uint32_t offset) {
      store(chunk, offset, dequantize_pack(header_.get_quantized_format(), encoded.data, offset));
    });
  }

  ALLRAIL_DEVICE void post_receive(int /*peer*/, size_t /*step*/,
                                   const ArraySlice& /*target*/) const {}

  ALLRAIL_DEVICE BytePack load_received(int peer, uint32_t offset) const {
    if (!is_quantized()) return get_received_packs(offset)[peer];
    return dequantize_pack(header_.get_quantized_format(),
                           get_peer_recv_slot(peer) + Layout::kPayloadOffset, offset);
  }

  template <class Bytes>
  ALLRAIL_DEVICE void receive_from(int peer, const Bytes& target) const {
    for_each_chunk_pack(
        target, [&](uint32_t offset) { store(target, offset, load_received(peer, offset)); });
  }

  template <class Bytes>
  ALLRAIL_DEVICE void reduce_chunk(const Bytes& local, const Bytes& out) const {
    for_each_chunk_pack(local, [&](uint32_t offset) {
      const int rank_count = context_.layout.rank_count;
      if (!is_quantized()) {
        return store(
            out, offset,
            Reduction::reduce(header_, rank_count, local, offset, get_received_packs(offset)));
      }
      const std::byte* local_chunk = sums_quantized_local(header_, is_two_shot_)
                                         ? RowCodec(context_).get_encoded_chunk()
                                         : nullptr;
      store(out, offset,
            sum_quantized_packs(header_, rank_count, get_raw_packs(0), local_chunk,
                                load(local, offset), offset));
    });
  }

  template <class Source, class Target>
  ALLRAIL_DEVICE void copy_chunk(const Source& source, const Target& target) const {
    for_each_chunk_pack(target,
                        [&](uint32_t offset) { store(target, offset, load(source, offset)); });
  }

 private:
  static constexpr unsigned kHeaderWords = sizeof(Header) / sizeof(uint64_t);
  static constexpr unsigned kMinStagingSteps = 2;

  template <class Bytes, class Visit>
  ALLRAIL_DEVICE void for_each_chunk_pack(const Bytes& chunk, Visit visit) const {
    cursor_.for_each_pack(chunk.size(), visit);
  }

  ALLRAIL_DEVICE bool is_quantized() const { return kHasCodec && is_lossy(header_.encoding); }

  // Returns an empty span if `chunk` is sent raw to `peers`.
  template <class Bytes>
  ALLRAIL_DEVICE PackSpan encode(const Bytes& chunk, RankSet peers) {
    if (is_quantized()
            ? chunk.size() == 0
            : !is_lossless_ || !context_.should_encode || (peers & context_.proxied_peers) == 0 ||
                  !codec::LosslessLayout::is_valid_size(chunk.size()))
      return {};
    PackSpan source{get_aligned_data(chunk), chunk.size()};
    if (source.data == nullptr) {
      source.data = RowCodec(context_).get_packed_chunk();
      copy_chunk(chunk, source);
    }
    const uint64_t size = encode_chunk(context_, kernel_call_, header_, source);
    succeeded_ &= size != RowCodec::kFailed;
    return {RowCodec(context_).get_encoded_chunk(), size != RowCodec::kFailed ? size : 0};
  }

  template <class Bytes, class Visit>
  ALLRAIL_DEVICE void for_each_sent_pack(const Bytes& chunk, PackSpan encoded, Visit visit) const {
    const bool is_raw = encoded.size() == 0;
    cursor_.for_each_pack(is_raw ? chunk.size() : encoded.size(), [&](uint32_t offset) {
      visit(offset, is_raw ? load(chunk, offset) : load(encoded, offset));
    });
  }

  ALLRAIL_DEVICE uint64_t make_mark() const {
    return make_encoded_mark(step_ == 0, kernel_call_.get_sequence(), get_flag_value());
  }

  // Only the metadata threads read the marks, because a GPU serializes its reads of a host line.
  ALLRAIL_DEVICE bool decode_received() {
    if (!sync_threads_and(succeeded_)) return false;
    for (unsigned peer_index = get_metadata_thread_index(); peer_index < get_rank_count() - 1;
         peer_index += get_thread_count()) {
      std::byte* slot = get_recv_slot(peer_index);
      const uint64_t mark = load_relaxed_sys(as_words(slot + kEncodedMarkOffset));
      uint64_t chunk_header = 0;
      if (mark == make_mark())
        chunk_header = load_relaxed_sys(as_words(slot + Layout::kPayloadOffset));
      // A header of zero is corrupt, as is one of 1.
      if (mark == make_mark() && chunk_header == 0) chunk_header = 1;
      RowCodec(context_).get_state().chunk_headers[peer_index] = chunk_header;
    }
    decoded_mask_ =
        decode_chunks(context_, kernel_call_, get_recv_slot(0) + Layout::kPayloadOffset);
    return decoded_mask_ != RowCodec::kFailed;
  }

  ALLRAIL_DEVICE ReceivedPacks get_raw_packs(uint32_t offset) const {
    return {get_recv_slot(0) + Layout::kPayloadOffset + offset, context_.peer_buffer_size,
            get_rank()};
  }

  ALLRAIL_DEVICE auto get_received_packs(uint32_t offset) const {
    if constexpr (kHasCodec) {
      return DecodedPacks{get_raw_packs(offset).first_address,
                          RowCodec(context_).get_decoded_chunk(0) + offset,
                          decoded_mask_,
                          context_.peer_buffer_size,
                          static_cast<uint32_t>(context_.layout.max_chunk_size),
                          get_rank()};
    } else {
      return get_raw_packs(offset);
    }
  }

  // This thread's index among the metadata threads. Out of range outside the row's last block.
  static ALLRAIL_DEVICE unsigned get_metadata_thread_index() {
    return get_tile_index() == get_tile_count() - 1 ? get_thread_count() - 1 - get_thread_index()
                                                    : 1U << 16;
  }

  static ALLRAIL_DEVICE uint64_t* as_words(std::byte* slot) {
    return reinterpret_cast<uint64_t*>(slot);
  }

  ALLRAIL_DEVICE unsigned get_rank_count() const {
    return static_cast<unsigned>(context_.layout.rank_count);
  }
  ALLRAIL_DEVICE uint64_t get_flag_value() const {
    return kernel_call_.get_first_step() + step_ + 1;
  }
  ALLRAIL_DEVICE size_t get_ring_index() const { return (get_flag_value() - 1) % kMaxStepSlots; }
  ALLRAIL_DEVICE StepDescriptor& get_descriptor() const {
    return context_.control_block->descriptor_ring[get_ring_index()];
  }

  ALLRAIL_DEVICE std::byte* get_staging_slot(int peer) const {
    return context_.staging_buffers[static_cast<size_t>(peer)] + slot_offset_;
  }

  // An arena is far smaller than 4 GiB, and 32-bit offsets save registers.
  ALLRAIL_DEVICE std::byte* get_recv_slot(uint32_t peer_index) const {
    const uint32_t offset = peer_index * context_.peer_buffer_size + slot_offset_;
    return context_.recv_buffers + offset;
  }

  ALLRAIL_DEVICE std::byte* get_peer_recv_slot(int peer) const {
    const auto peer_index = static_cast<uint32_t>(peer < get_rank() ? peer : peer - 1);
    return get_recv_slot(peer_index);
  }

  using BlockFlags = std::array<uint64_t, kMaxGridBlocks>;

  // Returns the flag of the block that processes the same tile, and so the same packs, in the block
  // row that runs `step`.
  static ALLRAIL_DEVICE uint64_t* get_block_flag(BlockFlags& flags, size_t step) {
    return &flags[static_cast<unsigned>(step) % get_block_row_count() * get_tile_count() +
                  get_tile_index()];
  }

  ALLRAIL_DEVICE bool wait_for_step(BlockFlags& flags, size_t step) const {
    return kernel_call_.wait_for_block_flag(get_block_flag(flags, step),
                                            kernel_call_.get_first_step() + step + 1);
  }

  ALLRAIL_DEVICE bool throttle_staging(size_t chunk_size) const {
    const uint32_t chunks_in_flight =
        context_.max_staging_bytes / static_cast<uint32_t>(chunk_size);
    const uint32_t step_distance =
        chunks_in_flight > kMinStagingSteps ? chunks_in_flight : kMinStagingSteps;
    return step_ < step_distance ||
           wait_for_step(context_.state->signaled_flags, step_ - step_distance);
  }

  // Calls visit(peer, word_index, local value) for each header word assigned to this thread, over
  // all peers.
  template <class Visit>
  ALLRAIL_DEVICE void for_each_header_word(Visit visit) const {
    static_assert(offsetof(Header, sequence_or_tag) == (kHeaderWords - 1) * sizeof(uint64_t));
    for (unsigned item_index = get_metadata_thread_index();
         item_index < (get_rank_count() - 1) * kHeaderWords; item_index += get_thread_count()) {
      const auto peer_index = static_cast<int>(item_index / kHeaderWords);
      const unsigned word_index = item_index % kHeaderWords;
      visit(peer_index < get_rank() ? peer_index : peer_index + 1, word_index,
            word_index == kHeaderWords - 1 ? kernel_call_.get_sequence()
                                           : get_header_word(word_index));
    }
  }

  ALLRAIL_DEVICE uint64_t get_header_word(unsigned word_index) const {
    uint64_t value = 0;
    memcpy(&value, reinterpret_cast<const uint64_t*>(&header_) + word_index, sizeof value);
    return value;
  }

  ALLRAIL_DEVICE void write_step_metadata(size_t step_count) const {
    if (get_metadata_thread_index() == 0 && context_.proxied_peers != 0) {
      StepDescriptor& descriptor = get_descriptor();
      descriptor.is_first_step = step_ == 0;
      descriptor.is_only_step = step_count == 1;
      descriptor.is_payload_shared = false;
      descriptor.is_staged_on_gpu = context_.stages_on_gpu;
      descriptor.flag_count = context_.direct_peers == 0 ? get_tile_count() : 1;
    }
    if (step_ != 0) return;
    for_each_header_word([&](int peer, unsigned word_index, uint64_t value) {
      as_words(get_staging_slot(peer) + Layout::kHeaderOffset)[word_index] = value;
    });
    if (get_metadata_thread_index() == 0) {
      HostControlBlock& control_block = *context_.control_block;
      store_relaxed_sys(&control_block.sequence, kernel_call_.get_sequence());
      store_relaxed_sys(&control_block.operation, static_cast<uint64_t>(header_.operation));
      store_relaxed_sys(&control_block.first_step, kernel_call_.get_first_step());
      store_relaxed_sys(&control_block.end_step, kernel_call_.get_first_step() + step_count);
      store_relaxed_sys(&control_block.last_slot_offset,
                        context_.layout.get_step_slot_offset(UINT64_MAX));
    }
  }

  // `encoded_size` is zero for a raw chunk.
  ALLRAIL_DEVICE void record_sent_chunk(int peer, size_t raw_size, size_t encoded_size) const {
    const size_t bytes = encoded_size != 0 ? encoded_size : raw_size;
    const bool is_marked = encoded_size != 0 && !is_quantized();
    if (is_marked) *as_words(get_staging_slot(peer) + kEncodedMarkOffset) = make_mark();
    const auto peer_rank = static_cast<size_t>(peer);
    if ((context_.proxied_peers & make_rank_mask(peer)) != 0) {
      get_descriptor().sizes[peer_rank] =
          static_cast<uint32_t>(bytes) | (is_marked ? StepDescriptor::kEncodedBit : 0);
    } else {
      uint64_t& total = context_.state->bytes_sent[get_block_row()][peer_rank];
      total += bytes + (step_ == 0 ? sizeof(Header) : 0);
      store_relaxed_sys(&context_.control_block->bytes_sent[get_block_row()][peer_rank], total);
    }
  }

  ALLRAIL_DEVICE bool is_last_to_stage() const {
    if (get_tile_count() == 1) return true;
    uint32_t* staged_tile_count = &context_.state->staged_tile_counts[get_ring_index()];
    if (fetch_add_acq_rel_gpu(staged_tile_count, 1) != get_tile_count() - 1) return false;
    store_relaxed_gpu(staged_tile_count, 0);
    return true;
  }

  ALLRAIL_DEVICE void signal_staged() const {
    if (context_.direct_peers != 0 && is_last_to_stage()) {
      fence_acq_rel_sys();
      if (context_.proxied_peers != 0)
        store_relaxed_sys(get_descriptor().flags.data(), get_flag_value());
      for_each_rank_in(context_.direct_peers, [&](int peer) {
        store_relaxed_sys(as_words(get_staging_slot(peer)), get_flag_value());
      });
    } else if (context_.direct_peers == 0 && context_.proxied_peers != 0) {
      fence_acq_rel_sys();
      store_relaxed_sys(&get_descriptor().flags[get_tile_count() - 1 - get_tile_index()],
                        get_flag_value());
    }
    store_relaxed_sys(get_block_flag(context_.state->signaled_flags, step_), get_flag_value());
  }

  ALLRAIL_DEVICE bool wait_for_peers() const {
    uint64_t* block_row_flag = &context_.state->arrived_flags[get_block_row()];
    if (get_tile_index() != get_tile_count() - 1)
      return kernel_call_.wait_for_block_flag(block_row_flag, get_flag_value());
    bool arrived = true;
    for (unsigned peer_index = get_metadata_thread_index();
         arrived && peer_index < get_rank_count() - 1; peer_index += get_thread_count()) {
      arrived = kernel_call_.wait_for_flag(as_words(get_recv_slot(peer_index)), get_flag_value());
    }
    if (!sync_threads_and(arrived)) return false;
    if (get_tile_count() > 1 && get_metadata_thread_index() == 0)
      store_release_gpu(block_row_flag, get_flag_value());
    return true;
  }

  ALLRAIL_DEVICE bool check_headers() const {
    int mismatched_peer = -1;
    for_each_header_word([&](int peer, unsigned word_index, uint64_t value) {
      const uint64_t remote_value =
          load_relaxed_sys(as_words(get_peer_recv_slot(peer) + Layout::kHeaderOffset) + word_index);
      const bool is_mark =
          kHasCodec && word_index == kHeaderWords - 1 && remote_value == make_mark();
      if (remote_value != value && !is_mark) mismatched_peer = peer;
    });
    if (mismatched_peer < 0) return true;
    return kernel_call_.report_fault(Fault::Kind::kHeaderMismatch, [&](Fault& fault) {
      fault.peer = mismatched_peer;
      for (unsigned word_index = 0; word_index < kHeaderWords; ++word_index) {
        const uint64_t value = load_relaxed_sys(
            as_words(get_peer_recv_slot(mismatched_peer) + Layout::kHeaderOffset) + word_index);
        memcpy(reinterpret_cast<uint64_t*>(&fault.remote_header) + word_index, &value,
               sizeof value);
      }
    });
  }

  const KernelContext& context_;
  const KernelCall& kernel_call_;
  const Header& header_;
  const ChunkCursor& cursor_;
  uint32_t step_ = 0;  // Relative to the collective's first step.
  uint32_t slot_offset_ = 0;
  bool succeeded_ = true;  // For this thread.
  bool is_two_shot_ = false;
  bool is_lossless_ = false;   // Whether any rank may encode its chunks.
  uint64_t decoded_mask_ = 0;  // The indices of the peers whose current chunks were decoded.
};

}  // namespace allrail::gpu
