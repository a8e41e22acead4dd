// The kernels' loads and stores of the chunks in experts/expert_job.h.
#pragma once

#include "cuda/arithmetic.h"
#include "experts/expert_job.h"

namespace allrail::gpu {

struct BlockTeam {
  template <class Visit>
  static ALLRAIL_DEVICE void for_each(uint32_t count, Visit visit) {
    for (uint32_t index = get_thread_index(); index < count; index += get_thread_count())
      visit(index);
    sync_threads_and(true);
  }
  static ALLRAIL_DEVICE void set_bits(uint32_t* word, uint32_t mask) { or_relaxed_gpu(word, mask); }
};

// Padding is loaded as zeros.
ALLRAIL_DEVICE BytePack load_row_pack(const ExpertJob& job, size_t row, uint32_t offset) {
  return load(job.input.get_bytes(job.format, row, offset), 0);
}

// Adds packs in fp32. The sum of none is +0, and the sum of one keeps the sign of a zero.
template <class Format>
class PackAccumulator {
 public:
  ALLRAIL_DEVICE void add(BytePack pack, float weight) {
    const WideValues<Format> values = widen_pack<Format>(pack);
    ALLRAIL_UNROLL
    for (size_t i = 0; i < values.size(); ++i)
      totals_[i] = is_empty_ ? values[i] * weight : totals_[i] + values[i] * weight;
    is_empty_ = false;
  }
  ALLRAIL_DEVICE BytePack get_sum() const { return narrow_pack<Format>(totals_); }

 private:
  WideValues<Format> totals_{};
  bool is_empty_ = true;
};

ALLRAIL_NOINLINE BytePack compute_partial_sum(const ExpertJob& job, uint32_t sender,
                                              PackedRows::Position position) {
  const int32_t* rows = job.table.get_rows(sender, position.token);
  const float* weights = job.table.get_weights(sender, position.token);
  return visit_float_format(job.header.dtype.scalar, [&](auto format) {
    PackAccumulator<decltype(format)> accumulator;
    for (uint32_t slot = 0; slot < job.table.get_shape().topk; ++slot) {
      if (rows[slot] == RoutingTable::kNoRow) continue;
      accumulator.add(load_row_pack(job, static_cast<size_t>(rows[slot]), position.offset),
                      weights[slot]);
    }
    return accumulator.get_sum();
  });
}

ALLRAIL_DEVICE BytePack load(const InputRows& rows, uint32_t offset) {
  const PackedRows::Position position = rows.get_position(offset);
  return load_row_pack(rows.job, position.token, position.offset);
}

ALLRAIL_DEVICE BytePack load(const PartialSums& sums, uint32_t offset) {
  return compute_partial_sum(sums.job, sums.sender, sums.get_position(offset));
}

ALLRAIL_DEVICE void store(const ExpertRows& target, uint32_t offset, BytePack pack) {
  const ExpertJob& job = target.job;
  const PackedRows::Position position = target.get_position(offset);
  const int32_t* rows = job.table.get_rows(target.sender, position.token);
  for (uint32_t slot = 0; slot < job.table.get_shape().topk; ++slot) {
    if (rows[slot] == RoutingTable::kNoRow) continue;
    store(job.output.get_bytes(job.format, static_cast<size_t>(rows[slot]), position.offset), 0,
          pack);
  }
}

template <class Reduction, bool kHasCodec>
class BlockSteps;

template <class Reduction, bool kHasCodec>
ALLRAIL_DEVICE void add_partial_sums(const BlockSteps<Reduction, kHasCodec>& steps,
                                     const TokenRange& range) {
  const ExpertJob& job = range.job;
  const RoutingShape& shape = job.table.get_shape();
  const uint32_t stride = job.format.get_stride();
  const uint32_t size =
      (range.end.token - range.begin.token) * stride + range.end.offset - range.begin.offset;
  GridStrideRange::for_block_row().for_each_offset(size, [&](uint32_t offset) {
    const PackedRows::Position position{range.begin.token + (range.begin.offset + offset) / stride,
                                        (range.begin.offset + offset) % stride};
    const ArraySlice out = job.output.get_bytes(job.format, position.token, position.offset);
    if (out.size() == 0) return;
    store(out, 0, visit_float_format(job.header.dtype.scalar, [&](auto format) {
            PackAccumulator<decltype(format)> accumulator;
            for (uint32_t rank = 0; rank < shape.rank_count; ++rank) {
              if (!job.table.get_outgoing(rank).contains(position.token)) continue;
              const auto peer = static_cast<int>(rank);
              accumulator.add(
                  rank == shape.rank
                      ? compute_partial_sum(job, rank, position)
                      : steps.load_received(peer, range.get_outgoing(peer).get_offset(position)),
                  1);
            }
            return accumulator.get_sum();
          }));
  });
}

}  // namespace allrail::gpu
