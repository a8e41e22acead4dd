// Chooses the kernel and the grid for each collective.
#pragma once

#include <optional>

#include "gpu/block_budget.h"
#include "gpu/device.h"

namespace allrail::gpu {

// Returns the sum kernels' arguments if `job` is a one-shot sum of contiguous, aligned 16- or
// 32-bit floats.
std::optional<SumCall> make_sum_call(const Job& job, const KernelContext& context);
PolledSumCall make_polled_call(const SumCall& call);

class LaunchPlanner {
 public:
  LaunchPlanner(const Layout& layout, const BlockBudget& budget)
      : layout_(layout), budget_(budget) {}

  Grid plan_grid(size_t step_count, size_t chunk_size) const;
  // Empty if the call is too large to be polled.
  std::optional<Grid> plan_polled_grid(const SumCall& call) const;
  KernelLaunch plan_polled_sum(const PolledSumCall& call, const Grid& grid) const;
  KernelLaunch plan_sum(const SumCall& call) const;
  KernelLaunch plan_collective(const CollectiveCall& call) const;

 private:
  unsigned get_block_limit(unsigned thread_count) const {
    return budget_.get_block_limit(thread_count, layout_.rank_count);
  }
  Grid fit_grid(size_t step_count, size_t tile_count, unsigned thread_count,
                unsigned block_limit) const;

  const Layout& layout_;
  const BlockBudget& budget_;
};

}  // namespace allrail::gpu
