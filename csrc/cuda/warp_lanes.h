// The GPU implementation of the `Lanes` interface in codec/lossless_format.h. A warp runs one
// group, and every thread of the warp must make the same calls.
#pragma once

#include "codec/words.h"
#include "cuda/primitives.h"

namespace allrail::gpu {

struct WarpLanes {
  using Word = uint32_t;
  // One on a GPU. The emulator's warps have a single thread.
  static constexpr uint32_t kThreadLanes = codec::kLaneCount / kWarpThreads;
  using Masks = std::array<uint32_t, kThreadLanes>;

  static ALLRAIL_DEVICE uint32_t get_first_lane() {
    return get_thread_index() % kWarpThreads * kThreadLanes;
  }

  template <class Visit>
  static ALLRAIL_DEVICE void for_each_word(Visit visit) {
    for (uint32_t index = 0; index < kThreadLanes; ++index) visit(get_first_lane() + index);
  }

  static ALLRAIL_DEVICE Word get_lane_indices(uint32_t lane) { return lane; }

  static ALLRAIL_DEVICE Word compute_codes(Word exponents, uint32_t base) {
    return min_bytes(subtract_bytes(exponents, base * codec::kEachByte), 7 * codec::kEachByte);
  }

  static ALLRAIL_DEVICE void set_mask(Masks& masks, uint32_t lane, Word word) {
    masks[lane % kThreadLanes] = word;
  }

  static ALLRAIL_DEVICE uint32_t count_thread_bits(const Masks& masks) {
    uint32_t count = 0;
    for (const uint32_t mask : masks) count += count_ones(mask);
    return count;
  }
  static ALLRAIL_DEVICE uint32_t count_set_bits(const Masks& masks) {
    return warp_reduce_add(count_thread_bits(masks));
  }

  template <class Visit>
  static ALLRAIL_DEVICE void for_each_set_bit(const Masks& masks, Visit visit) {
    sync_warp();  // The decoder reloads as 16 bits what it has stored as 32, so it needs a fence.
    uint32_t index = warp_exclusive_sum(count_thread_bits(masks));
    for_each_word([&](uint32_t lane) {
      for (uint32_t bits = masks[lane % kThreadLanes]; bits != 0; bits &= bits - 1)
        visit(index++, lane, static_cast<uint32_t>(find_lowest_set_bit(bits)));
    });
  }

  static ALLRAIL_DEVICE uint32_t sum_lanes(Word word, uint32_t extra) {
    return warp_reduce_add(word + extra);
  }

  template <class Function>
  static ALLRAIL_DEVICE uint32_t run_once(Function function) {
    return warp_reduce_add(get_first_lane() == 0 ? function() : 0);
  }
};

}  // namespace allrail::gpu
