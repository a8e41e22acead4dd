#include "gpu/launch_planner.h"

#include "base/assert.h"

namespace allrail::gpu {
namespace {

// Reserves one warp (32 threads x 16 bytes) for header writes and checks, so it copies no payload
// in a small collective.
constexpr size_t kHeaderWarpBytes = kWarpSize * kPackBytes;
// Small blocks spread a polled call's reads over several multiprocessors.
constexpr unsigned kPolledThreads = 256;

constexpr size_t divide_rounding_up(size_t dividend, size_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

// Returns one thread per BytePack, rounded up to whole warps and capped at kMaxSumThreads.
unsigned count_threads(size_t bytes) {
  const size_t warp_count = std::max<size_t>(divide_rounding_up(bytes, kWarpSize * kPackBytes), 1);
  return static_cast<unsigned>(std::min<size_t>(warp_count * kWarpSize, kMaxSumThreads));
}

bool is_pack_aligned(const ArraySlice& slice) {
  return slice.get_contiguous_data() != nullptr && slice.get_alignment(kPackBytes) == kPackBytes &&
         slice.size() % kPackBytes == 0;
}

KernelId select_kernel(KernelId kernel_family, const Header& header) {
  return KernelId(static_cast<int>(kernel_family) + static_cast<int>(header.dtype.scalar));
}

PackSpan to_pack_span(const ArraySlice& slice) {
  return {slice.get_contiguous_data(), slice.size()};
}

}  // namespace

std::optional<SumCall> make_sum_call(const Job& job, const KernelContext& context) {
  const Header& header = job.header;
  if (job.algorithm != Algorithm::kOneShot || header.op != ReduceOp::kSum ||
      header.dtype.scalar > ScalarType::kFloat32 || !is_pack_aligned(job.x[0]) ||
      !is_pack_aligned(job.out[0])) {
    return std::nullopt;
  }
  const size_t row_bytes = header.get_row_bytes();
  RmsNorm<PackSpan> norm{};
  if (job.norm != nullptr) {
    const ArraySlice residual = job.norm->residual[0];
    const ArraySlice weight = job.norm->weight[0];
    if (row_bytes % kPackBytes != 0 || row_bytes > context.layout.max_chunk_size ||
        !is_pack_aligned(residual) || !is_pack_aligned(weight)) {
      return std::nullopt;
    }
    norm = {*job.norm, to_pack_span(residual), to_pack_span(weight)};
  }
  const Chunks chunks = Chunks::for_reduction(context.layout, job.x[0].size(), row_bytes);
  return SumCall{.header = header,
                 .algorithm = {{chunks}, to_pack_span(job.x[0]), to_pack_span(job.out[0]), true},
                 .norm = norm,
                 .context = context};
}

PolledSumCall make_polled_call(const SumCall& call) {
  const KernelContext& context = call.context;
  ALLRAIL_ASSERT(call.algorithm.x.size() <= context.layout.polled_capacity);
  const size_t first_buffer_offset = context.layout.get_polled_buffer_offset(0);
  PolledSumCall polled_call{.digest = HeaderDigest::encode(call.header),
                            .state = context.state,
                            .x = call.algorithm.x.data,
                            .out = call.algorithm.out.data,
                            .size = static_cast<uint32_t>(call.algorithm.x.size()),
                            .chunk_size = static_cast<uint32_t>(call.algorithm.chunks.size),
                            .row_bytes = static_cast<uint32_t>(call.header.get_row_bytes()),
                            .buffer_stride = static_cast<uint32_t>(
                                context.layout.get_polled_buffer_offset(1) - first_buffer_offset),
                            .recv_buffer = context.recv_buffers + first_buffer_offset,
                            .send_buffers = {},
                            .step_call = call};
  size_t peer_index = 0;
  for_each_rank(context.direct_peers, [&](int peer) {
    polled_call.send_buffers.at(peer_index++) =
        context.staging_buffers[static_cast<size_t>(peer)] + first_buffer_offset;
  });
  return polled_call;
}

Grid LaunchPlanner::fit_grid(size_t step_count, size_t tile_count, unsigned thread_count,
                             unsigned block_limit) const {
  // A block row must consume step k - W before it sends step k, so the row count must divide the
  // window W.
  const auto block_row_limit = std::min<size_t>({kMaxBlockRows, layout_.window, block_limit});
  const size_t block_row_count =
      step_count <= block_row_limit ? step_count : std::bit_floor(block_row_limit);
  const size_t grid_tile_count = std::clamp<size_t>(tile_count, 1, block_limit / block_row_count);
  return {static_cast<unsigned>(grid_tile_count), static_cast<unsigned>(block_row_count),
          thread_count};
}

Grid LaunchPlanner::plan_grid(size_t step_count, size_t chunk_size) const {
  const size_t tile_count =
      divide_rounding_up(chunk_size + kHeaderWarpBytes, kThreadsPerBlock * kPackBytes);
  return fit_grid(step_count, tile_count, kThreadsPerBlock, get_block_limit(kThreadsPerBlock));
}

// Each block exchanges data with the same block of each peer, so the grid must not depend on the
// GPU model.
std::optional<Grid> LaunchPlanner::plan_polled_grid(const SumCall& call) const {
  if (call.algorithm.x.size() > layout_.polled_capacity ||
      call.header.encoding != Compression::kNone)
    return std::nullopt;
  const Chunks& chunks = call.algorithm.chunks;
  const size_t row_bytes = call.header.get_row_bytes();
  const unsigned thread_count = row_bytes != 0 ? count_threads(row_bytes) : kPolledThreads;
  const size_t segment_bytes = row_bytes != 0 ? row_bytes : thread_count * kPackBytes;
  const Grid grid = fit_grid(chunks.count, divide_rounding_up(chunks.size, segment_bytes),
                             thread_count, kMaxGridBlocks);
  if (grid.block_row_count != chunks.count ||
      grid.tile_count * grid.block_row_count > get_block_limit(thread_count))
    return std::nullopt;
  return grid;
}

KernelLaunch LaunchPlanner::plan_polled_sum(const PolledSumCall& call, const Grid& grid) const {
  const KernelId kernel_family =
      layout_.rank_count == 2 ? KernelId::kPolledPairSum : KernelId::kPolledSum;
  return {select_kernel(kernel_family, call.step_call.header), grid, call};
}

KernelLaunch LaunchPlanner::plan_sum(const SumCall& call) const {
  const Chunks& chunks = call.algorithm.chunks;
  const size_t row_bytes = call.header.get_row_bytes();
  if (call.header.encoding != Compression::kNone) {
    // The codec needs many warps even if an RMSNorm row does not.
    const unsigned thread_count = std::max(count_threads(row_bytes), kThreadsPerBlock);
    const size_t tile_count = divide_rounding_up(chunks.size, thread_count * kPackBytes);
    return {select_kernel(KernelId::kEncodedSum, call.header),
            fit_grid(chunks.count, tile_count, thread_count, get_block_limit(thread_count)), call};
  }
  const auto plan_launch = [&](const Grid& grid) {
    const KernelId kernel_family =
        grid.block_row_count == chunks.count ? KernelId::kSmallSum : KernelId::kLargeSum;
    return KernelLaunch(select_kernel(kernel_family, call.header), grid, call);
  };
  // Uses one block per RMSNorm row, or one per small chunk, which avoids inter-block
  // synchronization.
  const size_t segment_bytes = row_bytes != 0 ? row_bytes : chunks.size;
  if (row_bytes == 0 && segment_bytes > kMaxSumThreads * kPackBytes)
    return plan_launch(plan_grid(chunks.count, chunks.size));
  const unsigned thread_count = count_threads(segment_bytes + kHeaderWarpBytes);
  const size_t tile_count = segment_bytes != 0 ? chunks.size / segment_bytes : 1;
  return plan_launch(
      fit_grid(chunks.count, tile_count, thread_count, get_block_limit(thread_count)));
}

KernelLaunch LaunchPlanner::plan_collective(const CollectiveCall& call) const {
  // The counts of a counted exchange are known only on the GPU, so it gets the largest grid.
  size_t step_count = SIZE_MAX;
  size_t chunk_size = layout_.max_chunk_size;
  if (call.job.algorithm != Algorithm::kUnevenAllToAll) {
    visit_algorithm(layout_, call.context.rank, call.job, [&](const auto& algorithm) {
      step_count = algorithm.get_step_count();
      chunk_size = algorithm.chunks.size;
    });
  }
  const bool needs_codec =
      is_lossy(call.job.header.encoding) || call.context.min_lossless_bytes != SIZE_MAX;
  return {needs_codec ? KernelId::kEncodedCollective : KernelId::kCollective,
          plan_grid(step_count, chunk_size), call};
}

}  // namespace allrail::gpu
