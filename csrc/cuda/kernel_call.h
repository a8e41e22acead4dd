// State common to all kernels that communicate: reads the SequenceState at the start, waits with a
// timeout, reports faults, and advances the SequenceState at the end.
#pragma once

#include "cuda/primitives.h"
#include "gpu/shared.h"

namespace allrail::gpu {

template <class Visit>
ALLRAIL_DEVICE void for_each_rank_in(RankSet ranks, Visit visit) {
  for (; ranks != 0; ranks &= ranks - 1) visit(find_lowest_set_bit(ranks));
}

// Timeout state of one wait. The timer starts only after several failed polls.
struct WaitTimer {
  unsigned poll_count = 0;
  uint64_t deadline = 0;
  uint64_t next_abort_check = 0;
};

class KernelCall {
 public:
  // With `reuse_sequence`, the call keeps the sequence number of the previous call.
  ALLRAIL_DEVICE KernelCall(const KernelContext& context, SequenceState& sequence_state,
                            const Header& header, bool reuse_sequence = false)
      : context_(context),
        sequence_state_(sequence_state),
        header_(header),
        first_step_(sequence_state.step),
        sequence_(sequence_state.sequence + (reuse_sequence ? 0 : 1)) {}

  ALLRAIL_DEVICE uint64_t get_first_step() const { return first_step_; }
  ALLRAIL_DEVICE uint64_t get_sequence() const { return sequence_; }

  // Every thread of the block must call it, and all get the same result.
  ALLRAIL_DEVICE bool can_start() const {
    return sync_threads_and(load_relaxed_gpu(&sequence_state_.terminated) == 0);
  }

  // Call after each unsuccessful poll. Returns false if the call has failed.
  ALLRAIL_DEVICE bool should_keep_waiting(WaitTimer& timer) const {
    constexpr unsigned kPollsPerCheck = 16;
    // The GPU serializes reads of one host word, so each block reads the abort flag rarely.
    constexpr uint64_t kAbortCheckPeriodNs = 1'000'000;
    relax_poll();
    if (++timer.poll_count % kPollsPerCheck != 0) return true;
    if (load_relaxed_gpu(&sequence_state_.terminated) != 0) return false;
    const uint64_t now = get_time_ns();
    if (now < timer.next_abort_check) return true;
    timer.next_abort_check = now + kAbortCheckPeriodNs;
    if (timer.deadline == 0) {
      timer.deadline = now + context_.timeout_ns;
      return true;
    }
    if (load_relaxed_sys(&context_.control_block->abort_flag) != 0) return false;
    return now <= timer.deadline || report_fault(Fault::Kind::kTimeout, [](Fault& /*fault*/) {});
  }

  // Waits until `flag`, in host memory, equals `value`. Only one thread of a grid should poll a
  // given flag.
  ALLRAIL_DEVICE bool wait_for_flag(const uint64_t* flag, uint64_t value) const {
    for (WaitTimer timer; load_acquire_sys(flag) != value;) {
      if (!should_keep_waiting(timer)) return false;
    }
    return true;
  }

  // Waits until another block's `flag` is at least `value`. Every thread of the block must call it,
  // and all get the same result.
  ALLRAIL_DEVICE bool wait_for_block_flag(const uint64_t* flag, uint64_t value) const {
    bool succeeded = true;
    for (WaitTimer timer; get_thread_index() == 0 && succeeded && load_acquire_gpu(flag) < value;)
      succeeded = should_keep_waiting(timer);
    return sync_threads_and(succeeded);
  }

  // A grid-wide barrier, usable once per collective. Returns false if any block has failed.
  ALLRAIL_DEVICE bool synchronize_grid(bool succeeded) const {
    DeviceState& state = *context_.state;
    if (!sync_threads_and(succeeded)) return false;
    if (get_thread_index() == 0 && fetch_add_acq_rel_gpu(&state.barrier_arrivals, 1) ==
                                       get_tile_count() * get_block_row_count() - 1) {
      store_relaxed_gpu(&state.barrier_arrivals, 0);
      store_release_gpu(&state.barrier_flag, first_step_ + 1);
    }
    return wait_for_block_flag(&state.barrier_flag, first_step_ + 1);
  }

  // Publishes the fault if it is the group's first; fill_details(fault) sets the fields specific to
  // `kind`. Always terminates the SequenceState and returns false.
  template <class FillDetails>
  ALLRAIL_DEVICE bool report_fault(Fault::Kind kind, FillDetails fill_details) const {
    if (fetch_add_acq_rel_gpu(&context_.state->fault_count, 1) == 0) {
      Fault& fault = context_.control_block->fault;
      fault.kind = kind;
      fault.local_header = header_;
      fault.sequence = sequence_;
      fill_details(fault);
      fence_acq_rel_sys();
      store_relaxed_sys(&context_.control_block->fault_flag, 1);
    }
    store_relaxed_gpu(&sequence_state_.terminated, 1);
    return false;
  }

  // Every thread must call it. The last block to finish advances the SequenceState. Returns true in
  // that block if any thread has failed: the caller must then poison the output, which no other
  // block writes any more.
  ALLRAIL_DEVICE bool finish_call(bool succeeded, size_t step_count,
                                  uint32_t block_count = get_tile_count() *
                                                         get_block_row_count()) const {
    constexpr uint32_t kFailureIncrement = 1U << 16;
    succeeded = sync_threads_and(succeeded);
    bool should_poison = false;
    if (get_thread_index() == 0) {
      if (!succeeded) store_relaxed_gpu(&sequence_state_.terminated, 1);
      uint32_t count = succeeded ? 1 : 1 + kFailureIncrement;
      if (block_count > 1) count += fetch_add_acq_rel_gpu(&sequence_state_.finished_blocks, count);
      // The count can exceed `block_count` after a polled call that failed in only some blocks.
      if (count % kFailureIncrement >= block_count) {
        store_relaxed_gpu(&sequence_state_.finished_blocks, 0);
        sequence_state_.step = first_step_ + step_count;
        sequence_state_.sequence = sequence_;
        should_poison = count > kFailureIncrement;
      }
    }
    return !sync_threads_and(!should_poison);
  }

 private:
  const KernelContext& context_;
  SequenceState& sequence_state_;
  const Header& header_;
  uint64_t first_step_;
  uint64_t sequence_;
};

}  // namespace allrail::gpu
