#pragma once

#include <algorithm>
#include <atomic>

#include "gpu/shared.h"

namespace allrail::gpu {

// Divides one GPU's resident blocks among this process's ranks. Thread-safe.
//
// A kernel's blocks wait for each other and for the peers' blocks, so the grids of all ranks that
// share a GPU must be resident simultaneously. Ranks in other processes get separate time slices.
class BlockBudget {
 public:
  explicit BlockBudget(unsigned multiprocessor_count)
      : multiprocessor_count_(multiprocessor_count) {}

  // All ranks of a group are added before any of them launches a kernel.
  void add_rank() { ++rank_count_; }
  void remove_rank() { --rank_count_; }

  // The largest grid of blocks with `thread_count` threads for a rank of a group of `group_size`.
  // One extra share is left for other kernels that wait, such as send and recv.
  unsigned get_block_limit(unsigned thread_count, int group_size) const {
    const unsigned share_count =
        std::min(rank_count_.load(std::memory_order_relaxed), static_cast<unsigned>(group_size)) +
        1;
    const unsigned resident_blocks = multiprocessor_count_ * (kMaxSumThreads / thread_count);
    return std::clamp(resident_blocks / share_count, 1U, kMaxGridBlocks);
  }

 private:
  const unsigned multiprocessor_count_;
  std::atomic<unsigned> rank_count_ = 0;
};

}  // namespace allrail::gpu
