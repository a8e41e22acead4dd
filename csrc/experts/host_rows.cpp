// The CPU's loads and stores of the chunks in expert_job.h.
#include <vector>

#include "collective/host_steps.h"
#include "experts/expert_job.h"

namespace allrail {
namespace {

// Calls visit(position, offset in the chunk, size) for each run of `rows` that lies within one
// token or one row of scales, including its padding.
template <class Visit>
void for_each_run(const PackedRows& rows, const RowFormat& format, Visit visit) {
  for (uint32_t offset = 0; offset < rows.size();) {
    const PackedRows::Position position = rows.get_position(offset);
    const uint32_t run_end = position.offset < format.get_scale_offset() ? format.get_scale_offset()
                                                                         : format.get_stride();
    const auto size =
        std::min(run_end - position.offset, static_cast<uint32_t>(rows.size()) - offset);
    visit(position, offset, size);
    offset += size;
  }
}

// Writes this rank's partial sum for `size` bytes of a token of `sender`.
void compute_partial_sum(const ExpertJob& job, uint32_t sender, PackedRows::Position position,
                         size_t size, std::byte* destination) {
  const size_t topk = job.table.get_shape().topk;
  const int32_t* rows = job.table.get_rows(sender, position.token);
  const float* token_weights = job.table.get_weights(sender, position.token);
  std::array<const std::byte*, RoutingShape::kMaxTopk> sources;
  std::array<float, RoutingShape::kMaxTopk> weights;
  std::vector<std::byte> packed_rows;  // Used only if expert_outputs is strided.
  size_t count = 0;
  size_t valid_size = 0;
  for (size_t slot = 0; slot < topk; ++slot) {
    if (rows[slot] == RoutingTable::kNoRow) continue;
    const ArraySlice row =
        job.input.get_bytes(job.format, static_cast<size_t>(rows[slot]), position.offset)
            .slice(0, size);
    valid_size = row.size();
    if (row.get_contiguous_data() != nullptr) {
      sources[count] = row.get_contiguous_data();
    } else {
      packed_rows.resize(topk * size);
      row.copy_to(&packed_rows[slot * size]);
      sources[count] = &packed_rows[slot * size];
    }
    weights[count++] = token_weights[slot];
  }
  static const auto get_kernel = get_instruction_sets().front().get_weighted_sum_kernel;
  run_weighted_sum_kernel(get_kernel(job.header.dtype.scalar), destination,
                          std::span(sources).first(count), weights.data(), valid_size);
  std::fill(destination + valid_size, destination + size, std::byte{0});
}

CopyMode select_row_copy_mode(const ExpertJob& job) {
  const size_t output_bytes = size_t{job.table.get_largest_token_count()} *
                              job.table.get_shape().topk * job.format.token_bytes;
  return output_bytes >= kMinNonTemporalBytes ? CopyMode::kNonTemporal : CopyMode::kPlain;
}

}  // namespace

void InputRows::copy_to(std::byte* destination, CopyMode mode) const {
  for_each_run(*this, job.format, [&](Position position, uint32_t offset, uint32_t size) {
    const ArraySlice run =
        job.input.get_bytes(job.format, position.token, position.offset).slice(0, size);
    run.copy_to(destination + offset, mode);
    std::fill(destination + offset + run.size(), destination + offset + size, std::byte{0});
  });
}

void ExpertRows::copy_from(const std::byte* source) const {
  const CopyMode mode = select_row_copy_mode(job);
  for_each_run(*this, job.format, [&](Position position, uint32_t offset, uint32_t size) {
    for (const int32_t row :
         std::span(job.table.get_rows(sender, position.token), job.table.get_shape().topk)) {
      if (row == RoutingTable::kNoRow) continue;
      job.output.get_bytes(job.format, static_cast<size_t>(row), position.offset)
          .slice(0, size)
          .copy_from(source + offset, mode);
    }
  });
}

void PartialSums::copy_to(std::byte* destination, CopyMode /*mode*/) const {
  for_each_run(*this, job.format, [&](Position position, uint32_t offset, uint32_t size) {
    compute_partial_sum(job, sender, position, size, destination + offset);
  });
}

void add_partial_sums(const HostSteps& steps, const TokenRange& range) {
  const ExpertJob& job = range.job;
  const RoutingShape& shape = job.table.get_shape();
  // Each peer's next partial sum. They arrive in the order of the tokens.
  std::array<const std::byte*, kMaxRanks> next_sums;
  steps.for_each_peer([&](int peer) {
    next_sums[static_cast<size_t>(peer)] =
        steps.get_received(peer, range.get_outgoing(peer).size());
  });
  for (PackedRows::Position position = range.begin; position.token <= range.end.token;
       position = {position.token + 1, 0}) {
    const size_t size =
        (position.token == range.end.token ? range.end.offset : job.format.get_stride()) -
        position.offset;
    const ArraySlice out =
        job.output.get_bytes(job.format, position.token, position.offset).slice(0, size);
    if (out.size() == 0) break;
    std::array<const std::byte*, kMaxRanks> sources;
    size_t count = 0;
    for (uint32_t rank = 0; rank < shape.rank_count; ++rank) {
      if (!job.table.get_outgoing(rank).contains(position.token)) continue;
      if (rank == shape.rank) compute_partial_sum(job, rank, position, size, steps.get_scratch());
      sources[count++] = rank == shape.rank
                             ? steps.get_scratch()
                             : std::exchange(next_sums[rank], next_sums[rank] + size);
    }
    if (count == 0) {
      std::fill_n(steps.get_scratch(), size, std::byte{0});
      sources[count++] = steps.get_scratch();
    }
    steps.reduce_into(out, std::span(sources).first(count));
  }
}

}  // namespace allrail
