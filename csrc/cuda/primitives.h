// The GPU intrinsics that the kernels use. Tests replace this file to run kernels on host threads.
//
// Host memory is accessed only by loads and stores, because not every bus supports atomic
// read-modify-write. Counters that several blocks update are in GPU memory.
#pragma once

#include <cstddef>
#include <cstdint>

#define ALLRAIL_DEVICE __device__ __forceinline__
#define ALLRAIL_NOINLINE __device__ __noinline__
// 1,024 threads of any kernel fit on one multiprocessor, which bounds their registers at 64.
#define ALLRAIL_KERNEL(max_threads) \
  __global__ __launch_bounds__(max_threads, 1024 / (max_threads)) void
#define ALLRAIL_GRID_CONSTANT(Type) const __grid_constant__ Type
#define ALLRAIL_UNROLL _Pragma("unroll")
#define ALLRAIL_NO_UNROLL _Pragma("unroll 1")

namespace allrail::gpu {

using BytePack = uint4;

ALLRAIL_DEVICE unsigned get_thread_index() { return threadIdx.x; }
ALLRAIL_DEVICE unsigned get_thread_count() { return blockDim.x; }
ALLRAIL_DEVICE unsigned get_tile_index() { return blockIdx.x; }
ALLRAIL_DEVICE unsigned get_tile_count() { return gridDim.x; }
ALLRAIL_DEVICE unsigned get_block_row() { return blockIdx.y; }
ALLRAIL_DEVICE unsigned get_block_row_count() { return gridDim.y; }

// A block barrier. Returns whether `predicate` is true in all threads of the block.
ALLRAIL_DEVICE bool sync_threads_and(bool predicate) { return __syncthreads_and(predicate) != 0; }

// Returns to every thread the pairwise sum of `value` in thread order. Includes a block barrier.
ALLRAIL_DEVICE float block_reduce_sum(float value) {
  __shared__ float warp_sums[32];
  const auto warp_reduce_sum = [](float sum) {
    ALLRAIL_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    return sum;
  };
  const unsigned warp_lane = threadIdx.x % 32;
  value = warp_reduce_sum(value);
  __syncthreads();  // The previous call has read warp_sums.
  if (warp_lane == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce_sum(warp_lane < blockDim.x / 32 ? warp_sums[warp_lane] : 0.0F);
}

// These functions require every thread of the warp.
constexpr uint32_t kWarpThreads = 32;
ALLRAIL_DEVICE void sync_warp() { __syncwarp(); }
ALLRAIL_DEVICE uint32_t warp_reduce_add(uint32_t value) { return __reduce_add_sync(~0U, value); }

// The sum of `value` over the warp's lower threads.
ALLRAIL_DEVICE uint32_t warp_exclusive_sum(uint32_t value) {
  uint32_t sum = value;
  ALLRAIL_UNROLL
  for (unsigned distance = 1; distance < kWarpThreads; distance *= 2) {
    const uint32_t lower_sum = __shfl_up_sync(~0U, sum, distance);
    if (threadIdx.x % kWarpThreads >= distance) sum += lower_sum;
  }
  return sum - value;
}

ALLRAIL_DEVICE uint32_t count_ones(uint32_t bits) { return static_cast<uint32_t>(__popc(bits)); }
// On each of four unsigned bytes. The difference wraps around.
ALLRAIL_DEVICE uint32_t subtract_bytes(uint32_t a, uint32_t b) { return __vsub4(a, b); }
ALLRAIL_DEVICE uint32_t min_bytes(uint32_t a, uint32_t b) { return __vminu4(a, b); }

// Converts two floats to bf16 or fp16, rounding to nearest even. The GPU's NaN is 0x7FFF, the
// largest int16, so a signed minimum maps it to the canonical NaN and changes no other value.
ALLRAIL_DEVICE uint32_t narrow_to_bfloat16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return __vmins2(pair, 0x7FC07FC0);
}

ALLRAIL_DEVICE uint32_t narrow_to_float16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return __vmins2(pair, 0x7E007E00);
}

ALLRAIL_DEVICE void prefetch_l2(const std::byte* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

ALLRAIL_DEVICE int find_lowest_set_bit(uint64_t bits) {
  return __ffsll(static_cast<long long>(bits)) - 1;
}

ALLRAIL_DEVICE uint64_t get_time_ns() {
  uint64_t time_ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time_ns));
  return time_ns;
}

ALLRAIL_DEVICE void relax_poll() {}

// System-scope accesses, for words shared with the host, a NIC or another GPU.
ALLRAIL_DEVICE uint64_t load_acquire_sys(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

ALLRAIL_DEVICE uint64_t load_relaxed_sys(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// Has release semantics after fence_acq_rel_sys(). One fence covers any number of stores.
ALLRAIL_DEVICE void store_relaxed_sys(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

ALLRAIL_DEVICE void fence_acq_rel_sys() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }

// Loads received payload, bypassing non-coherent caches.
ALLRAIL_DEVICE BytePack load_volatile(const std::byte* source) {
  BytePack pack;
  asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "l"(source)
               : "memory");
  return pack;
}

// For packs that another GPU accesses concurrently. Each 32-bit word is atomic.
ALLRAIL_DEVICE BytePack load_polled(const std::byte* source) { return load_volatile(source); }

ALLRAIL_DEVICE void store_polled(std::byte* address, BytePack pack) {
  asm volatile("st.volatile.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(pack.x), "r"(pack.y), "r"(pack.z), "r"(pack.w)
               : "memory");
}

// For counters in GPU memory. Returns the old value.
ALLRAIL_DEVICE uint32_t fetch_add_acq_rel_gpu(uint32_t* counter, uint32_t amount) {
  uint32_t old_value;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], %2;"
               : "=r"(old_value)
               : "l"(counter), "r"(amount)
               : "memory");
  return old_value;
}

ALLRAIL_DEVICE uint32_t fetch_add_relaxed_gpu(uint32_t* counter, uint32_t amount) {
  return atomicAdd(counter, amount);
}

ALLRAIL_DEVICE void or_relaxed_gpu(uint32_t* word, uint32_t mask) { atomicOr(word, mask); }

// Increments `counter` modulo `period`, with relaxed ordering. Returns the old value.
ALLRAIL_DEVICE uint32_t fetch_increment_wrapping(uint32_t* counter, uint32_t period) {
  return atomicInc(counter, period - 1);
}

ALLRAIL_DEVICE uint32_t load_relaxed_gpu(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

ALLRAIL_DEVICE void store_relaxed_gpu(uint32_t* counter, uint32_t value) {
  asm volatile("st.relaxed.gpu.u32 [%0], %1;" : : "l"(counter), "r"(value) : "memory");
}

// Releases at GPU scope only. A system-scope release would cost a bus round trip.
ALLRAIL_DEVICE void store_release_gpu(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

ALLRAIL_DEVICE uint64_t load_acquire_gpu(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

}  // namespace allrail::gpu
