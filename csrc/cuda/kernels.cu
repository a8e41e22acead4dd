#include "codec/samples.h"
#include "cuda/experts.h"
#include "cuda/kernels.h"
#include "cuda/polled_sum.h"
#include "cuda/rms_norm.h"
#include "cuda/steps.h"
#include "gpu/checksum.h"

namespace allrail::gpu {
namespace {

// The sum kernels implement the all-reduce that inference engines call. With a residual they run
// RMSNorm as an epilogue, and each block sums whole rows.
template <class Format>
ALLRAIL_DEVICE void normalize_chunk(const SumCall& call, size_t step) {
  const Chunks& chunks = call.algorithm.chunks;
  sync_threads_and(true);
  normalize_rows<Format>(call.norm, chunks.get_chunk(call.algorithm.out, step),
                         chunks.get_chunk(call.norm.residual, step), call.norm.weight,
                         get_tile_index(), get_tile_count());
}

ALLRAIL_DEVICE void poison_outputs(const SumCall& call) {
  poison_output(call.algorithm.out);
  poison_output(call.norm.residual);
}

// `kSmall` requires one block row per chunk.
template <class Format, bool kSmall, bool kHasCodec = false>
ALLRAIL_DEVICE void run_step_sum(const SumCall& call) {
  const KernelCall kernel_call(call.context, call.context.state->collectives, call.header);
  const RmsNorm<PackSpan>& norm = call.norm;
  const ChunkCursor cursor(
      static_cast<uint32_t>(norm.row_length * sizeof(typename Format::Stored)));
  if (const size_t offset = get_block_row() * call.algorithm.chunks.size + cursor.get_offset();
      offset < norm.residual.size()) {
    prefetch_l2(norm.residual.data + offset);
    prefetch_l2(norm.weight.data + get_thread_index() * kPackBytes);
  }
  const auto normalize = [&](size_t step) {
    if (norm.row_length != 0) normalize_chunk<Format>(call, step);
  };
  const bool succeeded =
      kernel_call.can_start() &&
      BlockSteps<SumReduction<Format>, kHasCodec>(call.context, kernel_call, call.header, cursor)
          .template run<kSmall>(call.algorithm, normalize);
  if (kernel_call.finish_call(succeeded, call.algorithm.get_step_count())) poison_outputs(call);
}

template <class Format, bool kSmall>
ALLRAIL_KERNEL(kMaxSumThreads)
allrail_sum(ALLRAIL_GRID_CONSTANT(SumCall) call) {
  run_step_sum<Format, kSmall>(call);
}

template <class Format>
ALLRAIL_KERNEL(kMaxSumThreads)
allrail_encoded_sum(ALLRAIL_GRID_CONSTANT(SumCall) call) {
  run_step_sum<Format, false, true>(call);
}

// Each block row encodes and decodes a chunk of samples in GPU memory, and stores its best time.
ALLRAIL_KERNEL(kThreadsPerBlock)
allrail_measure_codec(ALLRAIL_GRID_CONSTANT(MeasureCodecCall) call) {
  const KernelContext& context = call.context;
  const KernelCall kernel_call(context, context.state->collectives, call.header);
  const RowCodec row_codec(context);
  const PackSpan chunk{row_codec.get_packed_chunk(), context.layout.max_chunk_size};
  GridStrideRange::for_block_row().for_each_offset(chunk.size(), [&](size_t offset) {
    const auto index = static_cast<uint32_t>(offset);
    store(chunk, offset,
          {codec::make_sample_word(index), codec::make_sample_word(index + 1),
           codec::make_sample_word(index + 2), codec::make_sample_word(index + 3)});
  });
  uint64_t best_time_ns = UINT64_MAX;
  for (int trial = 0; trial < 3; ++trial) {
    const uint64_t start_time_ns = get_time_ns();
    if (encode_chunk(context, kernel_call, call.header, chunk) == RowCodec::kFailed) return;
    const bool is_intact =
        row_codec.decode_chunk(codec::load_value<codec::ChunkHeader>(row_codec.get_encoded_chunk()),
                               row_codec.get_encoded_chunk(), chunk.data) ||
        kernel_call.report_fault(Fault::Kind::kCorruptChunk,
                                 [&](Fault& fault) { fault.peer = context.rank; });
    if (!row_codec.synchronize_row(kernel_call, is_intact)) return;
    best_time_ns = std::min(best_time_ns, get_time_ns() - start_time_ns);
  }
  if (get_tile_index() == 0 && get_thread_index() == 0)
    store_relaxed_sys(&context.control_block->codec_time_ns[get_block_row()], best_time_ns);
}

// Handles the uncommon results. Not inlined, so it adds no register pressure to the polled path.
template <class Format>
ALLRAIL_NOINLINE void finish_polled_sum(const SumCall& call, PollResult result) {
  if (result == PollResult::kArrived) return normalize_chunk<Format>(call, get_block_row());
  if (result == PollResult::kFallBack) return run_step_sum<Format, true>(call);
  // Blocks that succeeded have exited without counting as finished, so there may be no last block
  // to poison the output. Every failed block poisons it.
  KernelCall(call.context, call.context.state->collectives, call.header).finish_call(false, 0);
  poison_outputs(call);
}

template <class Format, bool kPair>
ALLRAIL_KERNEL(kMaxSumThreads)
allrail_polled_sum(ALLRAIL_GRID_CONSTANT(PolledSumCall) call) {
  PolledSum<Format, kPair> sum(call);
  const RmsNorm<PackSpan>& norm = call.step_call.norm;
  // With one block per row and one thread per BytePack, the epilogue stays in registers.
  const bool is_short_row = call.row_bytes <= get_thread_count() * kPackBytes &&
                            call.chunk_size <= get_tile_count() * call.row_bytes;
  RmsNormFragment<Format> fragment;
  const auto load_operands = [&] {
    if (call.row_bytes == 0 || !sum.is_active()) return;
    fragment.load_residual(norm.residual, sum.get_first_offset());
    fragment.load_weights(norm, norm.weight, get_thread_index() * kPackBytes);
  };
  if (kPair) load_operands();  // A sum over more peers needs the registers.
  const PollResult result = sum.run();
  if (result == PollResult::kArrived && call.row_bytes == 0) return;
  if (result != PollResult::kArrived || !is_short_row)
    return finish_polled_sum<Format>(call.step_call, result);
  if (!kPair) load_operands();
  normalize_short_row(norm, call.step_call.algorithm.out, norm.residual, sum.get_first_offset(),
                      sum.is_active(), fragment, sum.get_last_sum());
}

// The RMSNorm epilogue for rows that do not coincide with the blocks' tiles.
ALLRAIL_NOINLINE void normalize_generic_rows(const CollectiveCall& call) {
  const auto normalize = [&](auto format) {
    normalize_rows<decltype(format)>(call.norm, call.job.out[0], call.norm.residual[0],
                                     call.norm.weight[0],
                                     get_block_row() * get_tile_count() + get_tile_index(),
                                     get_block_row_count() * get_tile_count());
  };
  switch (call.job.header.dtype.scalar) {
    case ScalarType::kBfloat16: return normalize(Bfloat16());
    case ScalarType::kFloat16: return normalize(Float16());
    default: return normalize(Float32());
  }
}

ALLRAIL_DEVICE bool check_counts(const KernelCall& kernel_call, const CountTable& table) {
  const CountMismatch count_mismatch = table.find_mismatch();
  return !count_mismatch.found ||
         kernel_call.report_fault(Fault::Kind::kCountMismatch,
                                  [&](Fault& fault) { fault.count_mismatch = count_mismatch; });
}

template <bool kHasCodec>
ALLRAIL_KERNEL(kThreadsPerBlock)
allrail_collective(ALLRAIL_GRID_CONSTANT(CollectiveCall) call) {
  const Job& job = call.job;
  const KernelContext& context = call.context;
  const bool is_counted = job.algorithm == Algorithm::kUnevenAllToAll;
  const KernelCall kernel_call(context, context.state->collectives, job.header, is_counted);
  bool succeeded =
      kernel_call.can_start() &&
      (!is_counted || check_counts(kernel_call, {job.counts, context.layout.rank_count}));
  size_t step_count = 0;
  if (succeeded) {
    visit_algorithm(context.layout, context.rank, job, [&](const auto& algorithm) {
      step_count = algorithm.get_step_count();
      const ChunkCursor cursor(0);
      succeeded = BlockSteps<GenericReduction, kHasCodec>(context, kernel_call, job.header, cursor)
                      .run(algorithm, [](size_t /*step*/) {});
    });
  }
  if (call.norm.row_length != 0) {
    succeeded = kernel_call.synchronize_grid(succeeded);
    if (succeeded) normalize_generic_rows(call);
  }
  if (!kernel_call.finish_call(succeeded, step_count)) return;
  poison_output(call.norm.residual[0]);
  for (int part = 0; part < job.out.get_block_count(); ++part) poison_output(job.out[part]);
}

// The first phase of dispatch_tokens or combine_tokens, for one block.
ALLRAIL_KERNEL(kThreadsPerBlock) allrail_route_tokens(ALLRAIL_GRID_CONSTANT(ExpertCall) call) {
  const ExpertJob& job = call.job;
  const KernelContext& context = call.context;
  const KernelCall kernel_call(context, context.state->collectives, job.header);
  const auto gather = job.get_record_gather(context.layout);
  bool succeeded = kernel_call.can_start();
  if (succeeded) {
    job.write_record(BlockTeam());
    const ChunkCursor cursor(0);
    succeeded =
        sync_threads_and(BlockSteps<GenericReduction>(context, kernel_call, job.header, cursor)
                             .run(gather, [](size_t /*step*/) {}));
  }
  if (succeeded) {
    const RoutingFault routing = job.read_records(BlockTeam(), kernel_call.get_sequence());
    succeeded = routing.kind == RoutingFault::Kind::kNone ||
                kernel_call.report_fault(Fault::Kind::kRouting,
                                         [&](Fault& fault) { fault.routing = routing; });
  }
  kernel_call.finish_call(succeeded, gather.get_step_count());
}

// The second phase. A failed dispatch leaves counts of zero, so that the experts read no row.
template <bool kHasCodec>
ALLRAIL_KERNEL(kThreadsPerBlock)
allrail_exchange_tokens(ALLRAIL_GRID_CONSTANT(ExpertCall) call) {
  const ExpertJob& job = call.job;
  const KernelContext& context = call.context;
  const KernelCall kernel_call(context, context.state->collectives, job.header, true);
  size_t step_count = 0;
  const auto run_exchange = [&](const auto& algorithm) {
    step_count = algorithm.get_step_count();
    const ChunkCursor cursor(0);
    return BlockSteps<GenericReduction, kHasCodec>(context, kernel_call, job.header, cursor)
        .run(algorithm, [](size_t /*step*/) {});
  };
  const bool succeeded =
      kernel_call.can_start() && (job.is_dispatch() ? run_exchange(Dispatch(context.layout, job))
                                                    : run_exchange(Combine(context.layout, job)));
  if (!kernel_call.finish_call(succeeded, step_count)) return;
  if (!job.is_dispatch()) return poison_output(job.output.tokens[0]);
  GridStrideRange::for_block().for_each_offset(
      job.token_counts[0].size(), [&](size_t offset) { store(job.token_counts[0], offset, {}); });
}

// Copies this block row's chunks through `fifo`. Block row 0 also posts the request and waits for
// the proxy to complete the transfer.
ALLRAIL_DEVICE bool transfer_chunks(const KernelCall& kernel_call, const Header& header,
                                    const ArraySlice& x, P2pFifo& fifo, size_t chunk_size) {
  const bool is_leader = get_thread_index() == 0;
  const auto wait_for_flag = [&](const uint64_t& flag, uint64_t value) {
    return sync_threads_and(!is_leader || kernel_call.wait_for_flag(&flag, value));
  };
  const auto publish_flag = [&](uint64_t& flag, uint64_t value) {
    sync_threads_and(true);
    if (!is_leader) return;
    fence_acq_rel_sys();
    store_relaxed_sys(&flag, value);
  };
  if (get_block_row() == 0) {
    if (is_leader) fifo.header = header;
    publish_flag(fifo.requested_count, kernel_call.get_sequence());
  }
  for (size_t chunk_index = get_block_row();
       chunk_index == 0 || chunk_index * chunk_size < x.size();
       chunk_index += get_block_row_count()) {
    const ArraySlice chunk = x.slice(chunk_index * chunk_size, chunk_size);
    const uint64_t flag_value = P2pFifo::make_flag_value(kernel_call.get_sequence(), chunk_index);
    const size_t slot_index = chunk_index % P2pFifo::kSlotCount;
    std::byte* slot = fifo.slots[slot_index].data();
    if (header.operation == Operation::kSend) {
      if (chunk_index >= P2pFifo::kSlotCount &&
          !wait_for_flag(fifo.consumed_flags[slot_index].value, flag_value - P2pFifo::kSlotCount))
        return false;
      GridStrideRange::for_block().for_each_offset(
          chunk.size(), [&](size_t offset) { store(slot + offset, load(chunk, offset)); });
      publish_flag(fifo.filled_flags[slot_index].value, flag_value);
    } else {
      if (!wait_for_flag(fifo.filled_flags[slot_index].value, flag_value)) return false;
      GridStrideRange::for_block().copy(
          chunk.size(), [&](size_t offset) { return load_volatile(slot + offset); },
          [&](size_t offset, BytePack pack) { store(chunk, offset, pack); });
      // The proxy needs the consumed flag only if it will reuse the slot.
      if ((chunk_index + P2pFifo::kSlotCount) * chunk_size < x.size())
        publish_flag(fifo.consumed_flags[slot_index].value, flag_value);
    }
  }
  return get_block_row() != 0 || wait_for_flag(fifo.completed_count, kernel_call.get_sequence());
}

ALLRAIL_DEVICE void run_transfer(const KernelContext& context, const Header& header,
                                 const ArraySlice& x, P2pFifo& fifo,
                                 SequenceState& sequence_state) {
  const KernelCall kernel_call(context, sequence_state, header);
  const bool succeeded =
      kernel_call.can_start() &&
      transfer_chunks(kernel_call, header, x, fifo, context.layout.message_chunk_size);
  if (kernel_call.finish_call(succeeded, 0, get_block_row_count()) &&
      header.operation == Operation::kRecv)
    poison_output(x);
}

ALLRAIL_KERNEL(kThreadsPerBlock) allrail_transfer(ALLRAIL_GRID_CONSTANT(TransferCall) call) {
  run_transfer(call.context, call.header, call.x[0], *call.fifo, *call.sequence_state);
}

ALLRAIL_KERNEL(kThreadsPerBlock)
allrail_transfer_batch(ALLRAIL_GRID_CONSTANT(TransferBatchCall) call) {
  for (size_t index = 0; index < call.count; ++index) {
    const TransferBatchCall::Entry& transfer = call.entries[index];
    if (transfer.tile != get_tile_index()) continue;
    const StridedLayout layout(transfer.header.element_count * transfer.header.dtype.size);
    run_transfer(call.context, transfer.header, {layout, transfer.data}, *transfer.fifo,
                 *transfer.sequence_state);
  }
}

ALLRAIL_KERNEL(kThreadsPerBlock)
allrail_checksum(ALLRAIL_GRID_CONSTANT(ChecksumCall) call) {
  const auto [bytes, size] = call.ranges[get_block_row()];
  const GridStrideRange grid = GridStrideRange::for_block_row();
  const size_t block_index = get_block_row() * get_tile_count() + get_tile_index();
  call.partial_sums[block_index * kThreadsPerBlock + get_thread_index()] =
      compute_checksum(bytes, size, grid.first_pack_index, grid.pack_stride);
}

ALLRAIL_KERNEL(kThreadsPerBlock)
allrail_copy_segments(ALLRAIL_GRID_CONSTANT(CopySegmentsCall) call) {
  constexpr unsigned kMaxLanes = CopySegmentsCall::kThreadsPerSegment;
  const unsigned lane_count = get_thread_count() < kMaxLanes ? get_thread_count() : kMaxLanes;
  const GridStrideRange grid = GridStrideRange::for_block_row();
  const unsigned lane = grid.first_pack_index % lane_count;
  for (size_t index = grid.first_pack_index / lane_count; index < call.count;
       index += grid.pack_stride / lane_count) {
    const CopySegmentsCall::Segment segment = call.segments[index];
    const bool is_aligned = (reinterpret_cast<uintptr_t>(segment.source) |
                             reinterpret_cast<uintptr_t>(segment.target)) %
                                kPackBytes ==
                            0;
    const size_t packed_size = is_aligned ? segment.size / kPackBytes * kPackBytes : 0;
    GridStrideRange{lane, lane_count}.copy(
        packed_size, [&](size_t offset) { return load_volatile(segment.source + offset); },
        [&](size_t offset, BytePack pack) { store(segment.target + offset, pack); });
    for (size_t offset = packed_size + lane; offset < segment.size; offset += lane_count)
      segment.target[offset] = segment.source[offset];
  }
}

ALLRAIL_KERNEL(kThreadsPerBlock) allrail_pack(ALLRAIL_GRID_CONSTANT(PackCall) call) {
  const ArraySlice source = call.source[0].slice(call.source_offset, call.size);
  const ArraySlice target = call.target[0].slice(call.target_offset, call.size);
  GridStrideRange::for_block_row().for_each_offset(
      source.size(), [&](size_t offset) { store(target, offset, load(source, offset)); });
}

ALLRAIL_KERNEL(kThreadsPerBlock) allrail_store_row(ALLRAIL_GRID_CONSTANT(StoreRowCall) call) {
  for (size_t i = get_thread_index(); i < call.count; i += get_thread_count())
    call.target[i] = call.row[i];
  sync_threads_and(true);
  for (size_t side = 0; side < call.gpu_counts.size(); ++side) {
    const auto& [data, stride, element_size, count] = call.gpu_counts[side];
    for (size_t i = get_thread_index(); i < count; i += get_thread_count())
      call.target[side * count + i] =
          load_integer(data + static_cast<ptrdiff_t>(i) * stride, element_size);
  }
}

template <class Call>
KernelEntry make_kernel_entry(void (*kernel)(Call)) {
  return {reinterpret_cast<const void*>(kernel), sizeof(Call)};
}

}  // namespace

const std::array<KernelEntry, kKernelCount>& get_kernel_table() {
  static const std::array entries{make_kernel_entry(allrail_polled_sum<Bfloat16, true>),
                                  make_kernel_entry(allrail_polled_sum<Float16, true>),
                                  make_kernel_entry(allrail_polled_sum<Float32, true>),
                                  make_kernel_entry(allrail_polled_sum<Bfloat16, false>),
                                  make_kernel_entry(allrail_polled_sum<Float16, false>),
                                  make_kernel_entry(allrail_polled_sum<Float32, false>),

                                  make_kernel_entry(allrail_sum<Bfloat16, true>),
                                  make_kernel_entry(allrail_sum<Float16, true>),
                                  make_kernel_entry(allrail_sum<Float32, true>),
                                  make_kernel_entry(allrail_sum<Bfloat16, false>),
                                  make_kernel_entry(allrail_sum<Float16, false>),
                                  make_kernel_entry(allrail_sum<Float32, false>),
                                  make_kernel_entry(allrail_collective<false>),
                                  make_kernel_entry(allrail_transfer),
                                  make_kernel_entry(allrail_transfer_batch),
                                  make_kernel_entry(allrail_pack),
                                  make_kernel_entry(allrail_copy_segments),
                                  make_kernel_entry(allrail_store_row),
                                  make_kernel_entry(allrail_checksum),
                                  make_kernel_entry(allrail_route_tokens),
                                  make_kernel_entry(allrail_exchange_tokens<false>),
                                  make_kernel_entry(allrail_measure_codec),
                                  make_kernel_entry(allrail_encoded_sum<Bfloat16>),
                                  make_kernel_entry(allrail_encoded_sum<Float16>),
                                  make_kernel_entry(allrail_encoded_sum<Float32>),
                                  make_kernel_entry(allrail_collective<true>),
                                  make_kernel_entry(allrail_exchange_tokens<true>)};
  return entries;
}

}  // namespace allrail::gpu
