// The counts of all ranks in an all_to_all. Each rank validates the whole table, so all ranks
// detect the same mismatch.
#pragma once

#include <algorithm>

#include "array/array.h"
#include "base/error.h"

namespace allrail {

// One count for each rank, or none. At most one member is set.
struct RowCounts {
  bool is_empty() const { return on_host.empty() && on_gpu == nullptr; }

  std::span<const int64_t> on_host{};
  const Array* on_gpu = nullptr;
};

struct CountMismatch {
  static constexpr int kOutput = -1;
  static constexpr int kInput = -1;

  Failure to_failure(int rank) const;

  bool found = false;
  int sender = 0;    // kOutput if the receiver's output has the wrong row count.
  int receiver = 0;  // kInput if a count is negative, or exceeds the rows left in the input.
  int64_t sent_rows = 0;
  int64_t expected_rows = 0;
};

// A view of a table with one row per rank: its send counts, its recv counts, the row count of
// its output, and that of its input. kAny marks a value that the rank did not specify. A rank
// specifies the last only if it has counts on the GPU, and then both arrays may have spare rows.
class CountTable {
 public:
  static constexpr int64_t kAny = -1;

  static constexpr size_t get_row_width(int rank_count) {
    return 2 * static_cast<size_t>(rank_count) + 2;
  }

  constexpr CountTable(const int64_t* data, int rank_count)
      : data_(data), rank_count_(rank_count) {}

  constexpr int64_t get_send_count(int sender, int receiver) const {
    return get_row(sender)[receiver];
  }

  constexpr int64_t get_total_recv_count(int receiver) const {
    int64_t row_count = 0;
    for (int sender = 0; sender < rank_count_; ++sender)
      row_count += get_send_count(sender, receiver);
    return row_count;
  }

  constexpr int64_t get_max_count() const {
    int64_t row_count = 0;
    for (int sender = 0; sender < rank_count_; ++sender) {
      for (int receiver = 0; receiver < rank_count_; ++receiver)
        row_count = std::max(row_count, get_send_count(sender, receiver));
    }
    return row_count;
  }

  constexpr CountMismatch find_mismatch() const {
    for (int sender = 0; sender < rank_count_; ++sender) {
      int64_t remaining_rows = get_input_rows(sender);
      for (int receiver = 0; receiver < rank_count_ && has_spare_rows(sender); ++receiver) {
        const int64_t count = get_send_count(sender, receiver);
        if (count < 0 || count > remaining_rows)
          return {true, sender, CountMismatch::kInput, count, remaining_rows};
        remaining_rows -= count;
      }
    }
    for (int receiver = 0; receiver < rank_count_; ++receiver) {
      const int64_t* recv_counts = get_row(receiver) + rank_count_;
      for (int sender = 0; sender < rank_count_; ++sender) {
        if (recv_counts[sender] != kAny && recv_counts[sender] != get_send_count(sender, receiver))
          return {true, sender, receiver, get_send_count(sender, receiver), recv_counts[sender]};
      }
      const int64_t output_rows = recv_counts[rank_count_];
      const int64_t total = get_total_recv_count(receiver);
      if (output_rows != kAny &&
          (has_spare_rows(receiver) ? output_rows < total : output_rows != total))
        return {true, CountMismatch::kOutput, receiver, total, output_rows};
    }
    return {};
  }

 private:
  constexpr int64_t get_input_rows(int rank) const { return get_row(rank)[2 * rank_count_ + 1]; }
  constexpr bool has_spare_rows(int rank) const { return get_input_rows(rank) != kAny; }
  constexpr const int64_t* get_row(int rank) const {
    return data_ + static_cast<size_t>(rank) * get_row_width(rank_count_);
  }

  const int64_t* data_;
  int rank_count_;
};

// One rank's input or output, partitioned into each peer's rows.
struct RowPartition {
  constexpr ArraySlice operator[](int peer) const {
    size_t offset = 0;
    for (int lower_rank = 0; lower_rank < peer; ++lower_rank) offset += get_part_bytes(lower_rank);
    return array.slice(offset, get_part_bytes(peer));
  }

  constexpr size_t get_part_bytes(int peer) const {
    return static_cast<size_t>(is_input ? table.get_send_count(rank, peer)
                                        : table.get_send_count(peer, rank)) *
           row_bytes;
  }

  ArraySlice array;
  CountTable table;
  size_t row_bytes;
  int rank;
  bool is_input;
};

}  // namespace allrail
