// Splits messages into steps. Like Layout, this is constexpr arithmetic that GPU kernels also use.
#pragma once

#include <algorithm>

#include "mesh/layout.h"

namespace allrail {

// Rounds up to 128 bytes, so that part boundaries are aligned to CPU and GPU cache lines and never
// split an element of a reducible type.
constexpr size_t compute_aligned_part_size(size_t size_bytes, size_t part_count) {
  return ((size_bytes + part_count - 1) / part_count + 127) / 128 * 128;
}

// Wire format.
struct Chunks {
  // A message is split into up to four chunks so that staging, transmission and reduction overlap;
  // a larger one uses as many slots as it needs. An empty message has one chunk, which carries the
  // header. Rows are not split if `row_bytes` fits a slot and is a multiple of 16.
  constexpr Chunks(const Layout& layout, size_t size_bytes, size_t row_bytes = 0)
      : Chunks(layout.min_chunk_size, layout.max_chunk_size, size_bytes, row_bytes) {}

  static constexpr Chunks for_reduction(const Layout& layout, size_t size_bytes,
                                        size_t row_bytes = 0) {
    const size_t max_size = std::min(layout.max_chunk_size, size_t{Layout::kMaxReducedChunkSize});
    // The boundaries of such rows shift a lossy sum's blocks, so they must not depend on the
    // probes.
    const size_t min_size = row_bytes % 128 != 0 ? size_t{Layout::kMinRailChunkSize} : max_size;
    return {std::min(layout.min_chunk_size, min_size), max_size, size_bytes, row_bytes};
  }

  constexpr Chunks(size_t min_size, size_t max_size, size_t size_bytes, size_t row_bytes)
      : size(size_bytes) {
    if (size_bytes <= min_size) return;
    count = std::max(std::min<size_t>((size_bytes + min_size - 1) / min_size, 4),
                     (size_bytes + max_size - 1) / max_size);
    count += count % 2;  // Two rails get equal shares.
    size = compute_aligned_part_size(size_bytes, count);
    if (row_bytes == 0 || row_bytes % 16 != 0 || row_bytes > max_size) return;
    size = std::min((size + row_bytes - 1) / row_bytes, max_size / row_bytes) * row_bytes;
    count = (size_bytes + size - 1) / size;
  }

  template <class Bytes>
  constexpr Bytes get_chunk(const Bytes& array, size_t index) const {
    return array.slice(index * size, size);
  }

  size_t count = 1;
  size_t size;
};

// The costs that choose between the all-reduce schedules. Every rank must have the same values.
// docs/design.md has the formulas.
struct CostModel {
  double round_seconds = 5e-6;     // From one rank's send to its peer's use of the data.
  double write_seconds = 0.25e-6;  // For a write to one more peer.
  double bytes_per_second = 24.3e9;
};

// The smallest all-reduce that is two-shot, in bytes.
//
// One-shot sends the whole message to every peer in one round. Two-shot takes two rounds but sends
// 2/n as much to each peer, so it is faster once the saved bytes would take longer to send than one
// round. Two ranks send the same bytes either way, but loopback is CPU-bound, and there two-shot
// saves half of the reduction and the staging of a message that exceeds one chunk.
constexpr size_t compute_min_two_shot_bytes(const Layout& layout, const CostModel& model = {}) {
  if (layout.rank_count == 2 && layout.transport == TransportType::kLoopback)
    return Layout::kMaxReducedChunkSize + 1;
  if (layout.rank_count <= 2) return SIZE_MAX;
  const double rank_count = layout.rank_count;
  const double extra_seconds = model.round_seconds + (rank_count - 1) * model.write_seconds;
  const double saved_fraction = (rank_count - 1) * (rank_count - 2) / rank_count;
  return static_cast<size_t>(
             std::clamp(extra_seconds * model.bytes_per_second / saved_fraction, 0.0, 1e18)) +
         1;
}

// The step order of a two-shot all-reduce. Each chunk is scattered to its owners and gathered from
// them some steps later, so the two rounds overlap on the network.
// Wire format.
class TwoShotSchedule {
 public:
  struct Step {
    bool is_gather;
    size_t chunk_index;
  };

  constexpr TwoShotSchedule(const Layout& layout, size_t chunk_count)
      : chunk_count_(chunk_count), scatter_lead_(std::min(chunk_count, layout.window / 2)) {}

  constexpr size_t get_step_count() const { return 2 * chunk_count_; }

  constexpr Step operator[](size_t step) const {
    if (step < scatter_lead_) return {false, step};
    if (step >= get_step_count() - scatter_lead_) return {true, step - chunk_count_};
    const size_t interleaved_index = step - scatter_lead_;
    return interleaved_index % 2 == 0 ? Step{true, interleaved_index / 2}
                                      : Step{false, scatter_lead_ + interleaved_index / 2};
  }

  constexpr size_t get_gather_step(size_t chunk_index) const {
    return std::min(scatter_lead_ + 2 * chunk_index, chunk_count_ + chunk_index);
  }

  // The number of steps that must be consumed before `step` can be sent.
  constexpr size_t get_prerequisite_count(size_t step) const {
    const auto [is_gather, chunk_index] = (*this)[step];
    if (!is_gather) return 0;
    return chunk_index < scatter_lead_ ? chunk_index + 1 : 2 * chunk_index - scatter_lead_ + 2;
  }

 private:
  size_t chunk_count_;
  size_t scatter_lead_;
};

}  // namespace allrail
