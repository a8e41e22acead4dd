// Replaces csrc/cuda/primitives.h. Each GPU thread is a host thread. The fence only counts calls,
// so flag stores use release ordering, which ThreadSanitizer supports.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/clock.h"
#include "grid.h"

#define ALLRAIL_DEVICE inline
#define ALLRAIL_NOINLINE inline
#define ALLRAIL_KERNEL(max_threads) void
#define ALLRAIL_GRID_CONSTANT(Type) const Type&
#define ALLRAIL_UNROLL
#define ALLRAIL_NO_UNROLL

namespace allrail::gpu {

// A misaligned access faults on a GPU. UBSan reports it here.
struct alignas(16) [[gnu::may_alias]] BytePack {
  uint32_t x, y, z, w;
};

inline unsigned get_thread_index() { return emulator::thread_index.thread; }
inline unsigned get_thread_count() { return emulator::thread_index.thread_count; }
inline unsigned get_tile_index() { return emulator::thread_index.tile; }
inline unsigned get_tile_count() { return emulator::thread_index.tile_count; }
inline unsigned get_block_row() { return emulator::thread_index.block_row; }
inline unsigned get_block_row_count() { return emulator::thread_index.block_row_count; }
inline bool sync_threads_and(bool predicate) { return emulator::sync_threads_and(predicate); }
inline float block_reduce_sum(float value) { return emulator::block_reduce_sum(value); }
constexpr uint32_t kWarpThreads = 1;
inline void sync_warp() {}
inline uint32_t warp_reduce_add(uint32_t value) { return value; }
inline uint32_t warp_exclusive_sum(uint32_t /*value*/) { return 0; }
inline uint32_t count_ones(uint32_t bits) {
  return static_cast<uint32_t>(__builtin_popcount(bits));
}
using FourBytes [[gnu::vector_size(4)]] = uint8_t;
inline uint32_t subtract_bytes(uint32_t a, uint32_t b) {
  return std::bit_cast<uint32_t>(std::bit_cast<FourBytes>(a) - std::bit_cast<FourBytes>(b));
}
inline uint32_t min_bytes(uint32_t a, uint32_t b) {
  const auto first = std::bit_cast<FourBytes>(a);
  const auto second = std::bit_cast<FourBytes>(b);
  return std::bit_cast<uint32_t>(first < second ? first : second);
}
inline void prefetch_l2(const std::byte* /*address*/) {}
// The conversions use the CUDA toolkit's host implementations.
inline uint32_t pack_with_canonical_nan(uint16_t low, uint16_t high, int16_t canonical_nan) {
  const auto canonicalize_nan = [=](uint16_t bits) {
    return static_cast<uint16_t>(std::min(static_cast<int16_t>(bits), canonical_nan));
  };
  return canonicalize_nan(low) | uint32_t{canonicalize_nan(high)} << 16;
}
inline uint32_t narrow_to_bfloat16(float low, float high) {
  return pack_with_canonical_nan(__nv_bfloat16_raw(__float2bfloat16_rn(low)).x,
                                 __nv_bfloat16_raw(__float2bfloat16_rn(high)).x, 0x7FC0);
}
inline uint32_t narrow_to_float16(float low, float high) {
  return pack_with_canonical_nan(__half_raw(__float2half_rn(low)).x,
                                 __half_raw(__float2half_rn(high)).x, 0x7E00);
}
inline int find_lowest_set_bit(uint64_t bits) { return __builtin_ctzll(bits); }
inline uint64_t get_time_ns() {
  return static_cast<uint64_t>(Clock::now().time_since_epoch() / 1ns);
}
inline void relax_poll() { emulator::back_off(); }
inline void fence_acq_rel_sys() { emulator::add_to_counter(emulator::get_state().fence_count); }

// NOLINTBEGIN(readability-non-const-parameter): the built-ins write through them.
inline uint64_t load_acquire_sys(const uint64_t* flag) {
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}
inline uint64_t load_relaxed_sys(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}
inline void store_relaxed_sys(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
inline void store_release_gpu(uint64_t* flag, uint64_t value) { store_relaxed_sys(flag, value); }
inline uint64_t load_acquire_gpu(const uint64_t* flag) { return load_acquire_sys(flag); }
inline BytePack load_volatile(const std::byte* source) {
  return *reinterpret_cast<const BytePack*>(source);
}

// Accesses one word at a time, so that a reader can observe a partially written BytePack.
inline BytePack load_polled(const std::byte* source) {
  const auto load_word = [=](size_t index) {
    return __atomic_load_n(reinterpret_cast<const uint32_t*>(source) + index, __ATOMIC_RELAXED);
  };
  return {load_word(0), load_word(1), load_word(2), load_word(3)};
}
inline void store_polled(std::byte* address, BytePack pack) {
  auto* target = reinterpret_cast<uint32_t*>(address);
  for (const uint32_t word : {pack.x, pack.y, pack.z, pack.w})
    __atomic_store_n(target++, word, __ATOMIC_RELAXED);
}

// If this is inlined, GCC 12 miscompiles `n += fetch_add_acq_rel_gpu(counter, n)` to twice the old
// value.
[[gnu::noinline]] inline uint32_t fetch_add_acq_rel_gpu(uint32_t* counter, uint32_t amount) {
  return __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL);
}
inline uint32_t fetch_add_relaxed_gpu(uint32_t* counter, uint32_t amount) {
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}
inline uint32_t load_relaxed_gpu(const uint32_t* counter) {
  return __atomic_load_n(counter, __ATOMIC_RELAXED);
}
inline void store_relaxed_gpu(uint32_t* counter, uint32_t value) {
  __atomic_store_n(counter, value, __ATOMIC_RELAXED);
}
inline void or_relaxed_gpu(uint32_t* word, uint32_t mask) {
  __atomic_fetch_or(word, mask, __ATOMIC_RELAXED);
}
inline uint32_t fetch_increment_wrapping(uint32_t* counter, uint32_t period) {
  const uint32_t old_value = fetch_add_acq_rel_gpu(counter, 1);
  if (old_value == period - 1) store_relaxed_gpu(counter, 0);
  return old_value;
}
// NOLINTEND(readability-non-const-parameter)

}  // namespace allrail::gpu
