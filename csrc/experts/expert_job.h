// dispatch_tokens and combine_tokens, as algorithms over the `Steps` of collective/algorithms.h.
//
// Each call has two phases under one sequence number: an all-gather of small records (routing.h),
// and an exchange of rows. Step k of the exchange covers the same byte range of every rank's
// tokens, and a rank sends only the rows in that range that are routed between it and the peer,
// packed.
//
// Dispatch sends a token to a rank once, and that rank copies it to each of its experts. Combine is
// the reverse. A rank sends one partial sum for the token: its experts' outputs times their
// weights, added in fp32 in the order of topk_ids and rounded. The token's rank adds the partial
// sums in fp32 in rank order and rounds once, as reduce_scatter does.
#pragma once

#include "collective/algorithms.h"
#include "experts/routing.h"

namespace allrail {

// A row on the link is a token and then its scales, each padded to 16 bytes.
// Wire format.
struct RowFormat {
  static constexpr size_t kMaxPartBytes = size_t{1} << 29;

  static constexpr uint32_t pad(uint32_t size) { return (size + 15) / 16 * 16; }
  constexpr uint32_t get_scale_offset() const { return pad(token_bytes); }
  constexpr uint32_t get_stride() const {
    return std::max<uint32_t>(get_scale_offset() + pad(scale_bytes), 16);
  }

  uint32_t token_bytes;
  uint32_t scale_bytes;
};

struct TokenArrays {
  // Bytes of row `index`, from `offset` in RowFormat to the end of the token or of the scales.
  constexpr ArraySlice get_bytes(const RowFormat& format, size_t index, uint32_t offset) const {
    const bool is_scale = offset >= format.get_scale_offset();
    const size_t size = is_scale ? format.scale_bytes : format.token_bytes;
    return (is_scale ? scales : tokens)[0]
        .slice(index * size, size)
        .slice(is_scale ? offset - format.get_scale_offset() : offset, size);
  }

  ArrayBlocks tokens;
  ArrayBlocks scales{};
};

// Either call with validated arguments. It is plain data, so it can be a kernel argument.
struct ExpertJob {
  constexpr bool is_dispatch() const { return header.operation == Operation::kDispatchTokens; }
  // The bytes that the exchange covers if no rank has more than `token_count` tokens.
  constexpr Chunks get_chunks(const Layout& layout, size_t token_count) const {
    return {layout, token_count * format.get_stride(), format.get_stride()};
  }
  constexpr AllGather<const ArrayBlocks&> get_record_gather(const Layout& layout) const {
    const ArraySlice record = records[static_cast<int>(table.get_shape().rank)];
    return {{{layout, record.size()}}, record, records};
  }

  template <class Team>
  ALLRAIL_PORTABLE void write_record(const Team& team) const {
    if (is_dispatch()) return table.write_index_record(team, topk[0], topk_dtype.size);
    table.write_weight_record(team, topk[0], topk_dtype);
  }

  // Call once the records are gathered. Every thread of `team` gets the same result.
  template <class Team>
  ALLRAIL_PORTABLE RoutingFault read_records(const Team& team, uint64_t sequence) const {
    if (!is_dispatch()) return table.check_weight_records();
    const RoutingFault fault = table.check_index_records();
    if (fault.kind != RoutingFault::Kind::kNone) return fault;
    table.build(team, sequence, [&](size_t expert, uint32_t count) {
      store_integer(token_counts[0].get_address(expert * topk_dtype.size), topk_dtype.size, count);
    });
    return {};
  }

  Header header;
  RoutingTable table;
  RowFormat format;
  ArrayBlocks records;  // In `table`, one block for each rank.
  ArrayBlocks topk;     // topk_ids or topk_weights.
  DType topk_dtype;
  TokenArrays input;
  TokenArrays output;
  ArrayBlocks token_counts{};  // Has the dtype of topk_ids.
};

// The members of a TokenSet within one step's range, packed.
class PackedRows {
 public:
  struct Position {
    uint32_t token;
    uint32_t offset;  // In the token's row.
  };

  ALLRAIL_PORTABLE PackedRows(const TokenSet& set, uint32_t stride, Position begin, Position end)
      : set_(set),
        stride_(stride),
        first_index_(set.count_before(begin.token)),
        first_offset_(set.contains(begin.token) ? begin.offset : 0),
        size_(get_offset(end)) {}

  constexpr size_t size() const { return size_; }
  constexpr Position get_position(uint32_t offset) const {
    return {set_.tokens[first_index_ + (first_offset_ + offset) / stride_],
            (first_offset_ + offset) % stride_};
  }
  ALLRAIL_PORTABLE uint32_t get_offset(Position position) const {
    return (set_.count_before(position.token) - first_index_) * stride_ - first_offset_ +
           (set_.contains(position.token) ? position.offset : 0);
  }

 private:
  TokenSet set_;
  uint32_t stride_;
  uint32_t first_index_;
  uint32_t first_offset_;
  uint32_t size_;
};

// The range of every rank's tokens that one step covers.
struct TokenRange {
  // This rank's tokens that `receiver` has an expert for.
  ALLRAIL_PORTABLE PackedRows get_outgoing(int receiver) const {
    return {job.table.get_outgoing(static_cast<uint32_t>(receiver)), job.format.get_stride(), begin,
            end};
  }
  // The tokens of `sender` that this rank has an expert for.
  ALLRAIL_PORTABLE PackedRows get_incoming(int sender) const {
    return {job.table.get_incoming(static_cast<uint32_t>(sender)), job.format.get_stride(), begin,
            end};
  }

  const ExpertJob& job;
  PackedRows::Position begin;
  PackedRows::Position end;
};

// The chunks below are what `Steps` moves. The CPU uses their methods, which host_rows.cpp defines.
// The kernels use the loads and stores in cuda/experts.h.

struct InputRows : PackedRows {
  void copy_to(std::byte* destination, CopyMode mode = CopyMode::kPlain) const;

  const ExpertJob& job;
};

// A store goes to the row of each local expert that the token names.
struct ExpertRows : PackedRows {
  void copy_from(const std::byte* source) const;

  const ExpertJob& job;
  uint32_t sender;
};

// A load computes this rank's partial sum.
struct PartialSums : PackedRows {
  void copy_to(std::byte* destination, CopyMode mode = CopyMode::kPlain) const;

  const ExpertJob& job;
  uint32_t sender;
};

struct TokenExchange : ChunkedAlgorithm {
  ALLRAIL_PORTABLE TokenExchange(const Layout& layout, const ExpertJob& expert_job)
      : ChunkedAlgorithm{expert_job.get_chunks(layout, expert_job.table.get_largest_token_count())},
        job(expert_job) {}

  ALLRAIL_PORTABLE TokenRange get_range(size_t step) const {
    const size_t stride = job.format.get_stride();
    const auto get_position = [&](size_t offset) {
      offset = std::min(offset, job.table.get_largest_token_count() * stride);
      return PackedRows::Position{static_cast<uint32_t>(offset / stride),
                                  static_cast<uint32_t>(offset % stride)};
    };
    return {job, get_position(step * chunks.size), get_position((step + 1) * chunks.size)};
  }

  const ExpertJob& job;
};

struct Dispatch : TokenExchange {
  using TokenExchange::TokenExchange;

  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    const TokenRange range = get_range(step);
    steps.for_each_peer([&](int peer) {
      steps.send_to(peer, InputRows{range.get_outgoing(peer), job}, SourceLifetime::kOverwritten);
    });
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    const TokenRange range = get_range(step);
    const auto get_expert_rows = [&](int sender) {
      return ExpertRows{range.get_incoming(sender), job, static_cast<uint32_t>(sender)};
    };
    steps.for_each_peer([&](int peer) { steps.receive_from(peer, get_expert_rows(peer)); });
    steps.copy_chunk(InputRows{range.get_outgoing(steps.get_rank()), job},
                     get_expert_rows(steps.get_rank()));
  }
};

struct Combine : TokenExchange {
  using TokenExchange::TokenExchange;

  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    const TokenRange range = get_range(step);
    steps.for_each_peer([&](int peer) {
      steps.send_to(peer, PartialSums{range.get_incoming(peer), job, static_cast<uint32_t>(peer)},
                    SourceLifetime::kOverwritten);
    });
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    add_partial_sums(steps, get_range(step));
  }
};

class HostSteps;
// Writes the tokens in `range` to the job's output.
void add_partial_sums(const HostSteps& steps, const TokenRange& range);

}  // namespace allrail
