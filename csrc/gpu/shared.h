// Memory and kernel arguments shared by the kernels and the host.
//
//   DeviceState       GPU memory. Counters that only kernels advance, so a graph replay needs no
//                     new arguments. Outlives the group if a graph was captured.
//   HostControlBlock  Pinned memory. Kernel-proxy communication. Each word has one writer.
//   P2pFifo           Pinned memory. One per peer and direction, for send and recv.
#pragma once

#include "base/ranks.h"
#include "collective/algorithms.h"
#include "experts/expert_job.h"

namespace allrail::gpu {

// A grid has one block row (blockIdx.y) per step in flight. Each block of a row copies one tile
// (blockIdx.x) of that step's chunk, and each thread copies one BytePack at a time.
constexpr unsigned kThreadsPerBlock = 512;
// The sum kernels accept any block size that is a multiple of kWarpSize, up to this limit.
constexpr unsigned kMaxSumThreads = 1024;
constexpr unsigned kWarpSize = 32;
constexpr size_t kPackBytes = 16;
constexpr unsigned kMaxBlockRows = 16;
constexpr unsigned kMaxGridBlocks = 64;
constexpr size_t kMaxStepSlots = 2 * size_t{kMaxBlockRows};

template <class T>
using PerRank = std::array<T, kMaxRanks>;

// Counters of a series of serialized kernels: all collectives, or the transfers of one P2pFifo.
struct SequenceState {
  uint64_t step;
  uint64_t sequence;
  // Set by a failure or by close(). Later kernels access only this struct and their output.
  uint32_t terminated;
  uint32_t finished_blocks;
};

// The counters of polled all-reduces. See cuda/polled_sum.h.
struct PolledState {
  uint32_t buffer_index;
  uint32_t started_blocks;
  uint64_t bytes_sent;  // Per peer.
  // Flag value of the first step of the last call that fell back to the step protocol.
  uint64_t fallback_flag;
};

constexpr size_t get_fifo_index(int peer, bool is_send) {
  return 2 * static_cast<size_t>(peer) + (is_send ? 1 : 0);
}

// Each flag holds the number of the last step that reached its stage, plus one.
struct DeviceState {
  SequenceState collectives;
  PolledState polled;
  uint32_t fault_count;       // The thread that increments it from 0 reports its fault.
  uint32_t barrier_arrivals;  // Blocks that have reached the grid barrier.
  uint64_t barrier_flag;
  std::array<uint32_t, kMaxStepSlots> staged_tile_counts;  // Per slot.
  std::array<uint64_t, kMaxGridBlocks> signaled_flags;     // Per block.
  // Per block row: all peers' chunks have arrived.
  std::array<uint64_t, kMaxBlockRows> arrived_flags;
  std::array<uint64_t, kMaxGridBlocks> consumed_flags;  // Per block.
  std::array<PerRank<uint64_t>, kMaxBlockRows> bytes_sent;
  std::array<SequenceState, 2 * size_t{kMaxRanks}> fifos;
};

// The codec buffer is in GPU memory. It starts with each block row's state. Each row then has a
// packed chunk, an encoded chunk, and a decoded chunk for each peer. See cuda/row_codec.h.
struct alignas(128) CodecRowState {
  uint64_t barrier_generation;
  uint32_t barrier_arrivals;
  uint32_t escape_count;
  PerRank<uint64_t> chunk_headers;  // Of the current step, by peer index. Zero for a raw chunk.
};

constexpr size_t get_codec_chunk_offset(const Layout& layout, size_t block_row, size_t index) {
  return kMaxBlockRows * sizeof(CodecRowState) +
         (block_row * static_cast<size_t>(layout.rank_count + 1) + index) * layout.max_chunk_size;
}

// Describes a step staged in the send buffers. The proxy posts it once the first `flag_count` flags
// equal the step plus one. flags[0] also publishes the other fields.
struct alignas(64) StepDescriptor {
  bool is_first_step;
  bool is_only_step;
  // All proxied peers are sent the payload in the send buffer of the lowest proxied rank.
  bool is_payload_shared;
  bool is_staged_on_gpu;  // In the GpuSendBuffer, not in the arena.
  uint32_t flag_count;
  std::array<uint64_t, kMaxGridBlocks> flags;
  static constexpr uint32_t kEncodedBit = 1U << 31;  // In `sizes`: the chunk has an encoded mark.
  PerRank<uint32_t> sizes;
};

// The header of a polled all-reduce, except its sequence, encoded in one BytePack. No word equals
// the all-ones sentinel: the count is below 2^20, and `outer` holds two finite floats.
// Wire format.
struct alignas(kPackBytes) HeaderDigest {
  static HeaderDigest encode(const Header& header) {
    return {static_cast<uint32_t>(header.element_count) |
                static_cast<uint32_t>(header.operation) << 20 |
                static_cast<uint32_t>(header.dtype.scalar) << 28,
            static_cast<uint32_t>(header.extent), header.outer_count};
  }

  Header decode() const {
    const size_t scalar = (packed_fields >> 28) % kScalarNames.size();
    return {.operation = static_cast<Operation>(packed_fields >> 20 & 0xFF),
            .dtype = {kScalarNames[scalar], ScalarType(scalar) == ScalarType::kFloat32 ? 4U : 2U},
            .element_count = packed_fields & 0xFFFFF,
            .outer_count = outer,
            .extent = extent};
  }

  uint32_t packed_fields;
  uint32_t extent;
  uint64_t outer;
};

struct Fault {
  enum class Kind : uint8_t {
    kTimeout,
    kHeaderMismatch,
    kDigestMismatch,
    kCountMismatch,
    kRouting,
    kCorruptChunk,
  };

  Kind kind;
  Header local_header;
  uint64_t sequence;
  int peer = -1;
  Header remote_header{};
  HeaderDigest remote_digest{};
  CountMismatch count_mismatch{};
  RoutingFault routing{};
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): separate cache lines per writer.
struct alignas(128) HostControlBlock {
  alignas(64) uint64_t abort_flag;  // Set by the host to end every kernel's wait.
  // The current or most recent collective. The words are not updated atomically as a set, so a
  // reader may see values from two collectives.
  alignas(64) uint64_t sequence;
  uint64_t operation;
  uint64_t first_step;
  uint64_t end_step;
  // As the kernels compute it. The host compares it with its own layout.
  uint64_t last_slot_offset;
  uint64_t polled_bytes_sent;
  // Per block of a stalled polled all-reduce: the peers that the block waits for.
  alignas(64) std::array<RankSet, kMaxGridBlocks> awaited_peers;
  alignas(64) uint64_t fault_flag;
  Fault fault;
  std::array<StepDescriptor, kMaxStepSlots> descriptor_ring;
  // Bytes sent to direct peers, per block row.
  std::array<PerRank<uint64_t>, kMaxBlockRows> bytes_sent;
  // Per block row of the last MeasureCodecCall: the time to encode and decode a chunk.
  std::array<uint64_t, kMaxBlockRows> codec_time_ns;
  // Host-owned pinned buffers for copies to and from a SequenceState in GPU memory.
  SequenceState host_sequence_state;
  uint32_t terminated_value;  // Always 1.
};

// A transfer's chunks use the slots round-robin. The producer (the kernel for a send, the proxy for
// a recv) sets the slot's filled flag, and the consumer sets its consumed flag.
struct P2pFifo {
  static constexpr size_t kSlotCount = 4;
  static constexpr size_t kMaxChunkBytes = size_t{128} << 10;

  static constexpr uint64_t make_flag_value(uint64_t call_count, size_t chunk_index) {
    return (call_count << 32) + chunk_index + 1;
  }

  // Padded, because a GPU serializes its reads of one host cache line.
  struct alignas(128) SlotFlag {
    uint64_t value;
  };

  alignas(128) uint64_t requested_count;  // Written by the kernel.
  Header header;
  alignas(128) uint64_t completed_count;  // Written by the proxy.
  std::array<SlotFlag, kSlotCount> filled_flags;
  std::array<SlotFlag, kSlotCount> consumed_flags;
  alignas(128) std::array<std::array<std::byte, kMaxChunkBytes>, kSlotCount> slots;
};

// Arguments common to all kernels that communicate. Pointers are device pointers.
struct KernelContext {
  Layout layout;
  int rank;
  bool stages_on_gpu = false;  // Whether the proxied peers' staging buffers are in GPU memory.
  uint64_t timeout_ns = 0;     // Applies to each wait separately.
  RankSet direct_peers = 0;    // Peers whose recv buffers the kernel writes directly.
  RankSet proxied_peers = 0;
  DeviceState* state = nullptr;
  HostControlBlock* control_block = nullptr;
  std::byte* recv_buffers = nullptr;
  uint32_t peer_buffer_size = 0;
  uint32_t max_staging_bytes = 0;  // Limit on the bytes in flight to host memory.
  PerRank<std::byte*> staging_buffers{};
  std::byte* codec_buffer = nullptr;
  // From CompressionPolicy, when the call was launched.
  size_t min_lossless_bytes = SIZE_MAX;
  bool should_encode = false;
};

// A contiguous span whose address and size are multiples of kPackBytes.
struct PackSpan {
  constexpr size_t size() const { return bytes; }
  constexpr PackSpan slice(size_t offset, size_t size) const {
    offset = std::min(offset, bytes);
    return {data + offset, std::min(size, bytes - offset)};
  }

  std::byte* data;
  size_t bytes;
};

enum class KernelId : uint8_t {
  // Each of the first four values is the base index of three kernels: bf16, fp16 and fp32, in the
  // order of Scalar.
  kPolledPairSum = 0,
  kPolledSum = 3,
  kSmallSum = 6,
  kLargeSum = 9,
  kCollective = 12,
  kTransfer = 13,
  kTransferBatch = 14,
  kPack = 15,
  kCopySegments = 16,
  kStoreRow = 17,
  kChecksum = 18,
  kRouteTokens = 19,
  kExchangeTokens = 20,
  kMeasureCodec = 21,
  kEncodedSum = 22,  // Also a base index.
  kEncodedCollective = 25,
  kEncodedExchangeTokens = 26,
};
constexpr size_t kKernelCount = 27;

// In SumCall and CollectiveCall, `norm.row_length` is zero unless the call is all_reduce_rms_norm.
struct SumCall {
  Header header;
  OneShotReduce<PackSpan> algorithm;
  RmsNorm<PackSpan> norm{};
  KernelContext context;
};

// The host precomputes the addresses, because a polled kernel's instruction count affects latency.
struct PolledSumCall {
  static constexpr size_t kMaxPeers = 7;

  HeaderDigest digest;
  DeviceState* state;
  const std::byte* x;
  std::byte* out;
  uint32_t size;
  uint32_t chunk_size;
  uint32_t row_bytes;                              // Zero unless the call is all_reduce_rms_norm.
  uint32_t buffer_stride;                          // Bytes between consecutive polled buffers.
  std::byte* recv_buffer;                          // Polled buffer 0 for data from the first peer.
  std::array<std::byte*, kMaxPeers> send_buffers;  // Polled buffer 0 in each peer's recv buffer.
  SumCall step_call;
};

struct CollectiveCall {
  Job job;
  KernelContext context;
  RmsNorm<ArrayBlocks> norm{};
};

struct ExpertCall {
  ExpertJob job;
  KernelContext context;
};

struct MeasureCodecCall {
  Header header;
  KernelContext context;
};

struct TransferCall {
  Header header;
  ArrayBlocks x;
  P2pFifo* fifo;
  SequenceState* sequence_state;
  KernelContext context;
};

// Each block runs the transfers of one P2pFifo, in order.
struct TransferBatchCall {
  static constexpr size_t kMaxTransfers = 128;

  struct Entry {
    Header header;
    std::byte* data;
    P2pFifo* fifo;
    SequenceState* sequence_state;
    unsigned tile;
  };

  KernelContext context;
  size_t count = 0;
  std::array<Entry, kMaxTransfers> entries{};
};

// A gather or scatter. Each warp copies whole segments, which may have any alignment.
struct CopySegmentsCall {
  static constexpr unsigned kThreadsPerSegment = 32;

  struct Segment {
    std::byte* target;
    const std::byte* source;
    size_t size;
  };

  const Segment* segments;  // In pinned memory.
  size_t count;
};

// Each block row sums one range. Each thread writes its part of the checksum to `partial_sums`,
// which has kThreadsPerBlock entries for each block.
struct ChecksumCall {
  static constexpr size_t kMaxRanges = 8;

  struct Range {
    const std::byte* bytes;
    size_t size;
  };

  std::array<Range, kMaxRanges> ranges;
  uint64_t* partial_sums;
};

struct PackCall {
  ArrayBlocks source;
  ArrayBlocks target;
  size_t size;
  size_t source_offset = 0;
  size_t target_offset = 0;
};

struct StoreRowCall {
  struct Counts {
    const std::byte* data = nullptr;
    ptrdiff_t stride = 0;
    size_t element_size = 0;
    size_t count = 0;
  };

  int64_t* target;
  size_t count;
  std::array<int64_t, CountTable::get_row_width(kMaxRanks)> row;
  std::array<Counts, 2> gpu_counts{};  // They replace the send and the recv counts in `row`.
};

}  // namespace allrail::gpu
