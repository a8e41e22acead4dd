// Lower bounds for a two-rank bf16 all-reduce through pinned host memory, and the benchmark's other
// kernels. The bounds move the same bytes as allrail, with no header check, timeout or statistics.
#include <cuda_bf16.h>

#include <atomic>
#include <cstring>

#include "cuda/primitives.h"

namespace {

using namespace allrail::gpu;

constexpr unsigned kBlockThreads = 256;
constexpr size_t kMaxBytes = size_t{256} << 10;
constexpr size_t kSlotCount = 3;
constexpr unsigned kMaxPolls = 1'000'000;  // Ends a kernel whose peer is missing.

struct Slot {
  struct alignas(128) Flag {
    uint64_t sequence;
  };

  Flag flags[kMaxBytes / sizeof(BytePack) / kBlockThreads];
  BytePack packs[kMaxBytes / sizeof(BytePack)];
};

unsigned count_blocks(size_t bytes) {
  return static_cast<unsigned>((bytes / sizeof(BytePack) + kBlockThreads - 1) / kBlockThreads);
}

// With `kSentinel`, the receiver polls the data until no word is all ones. Otherwise each block
// writes its data, fences and sets its own flag.
template <bool kSentinel>
__global__ void all_reduce(const BytePack* x, BytePack* out, size_t pack_count, Slot* send_slots,
                           Slot* recv_slots, uint32_t* sequences) {
  const uint32_t sequence = sequences[blockIdx.x] + 1;
  const unsigned index = blockIdx.x * kBlockThreads + threadIdx.x;
  Slot& send_slot = send_slots[sequence % kSlotCount];
  Slot& recv_slot = recv_slots[sequence % kSlotCount];
  BytePack local_pack{};
  if (index < pack_count) send_slot.packs[index] = local_pack = x[index];
  __syncthreads();
  if (threadIdx.x == 0) sequences[blockIdx.x] = sequence;
  unsigned poll_count = 0;
  if constexpr (!kSentinel) {
    if (threadIdx.x == 0) {
      fence_acq_rel_sys();
      store_relaxed_sys(&send_slot.flags[blockIdx.x].sequence, sequence);
      while (load_relaxed_sys(&recv_slot.flags[blockIdx.x].sequence) != sequence &&
             ++poll_count < kMaxPolls) {
      }
    }
    __syncthreads();
  }
  if (index >= pack_count) return;
  auto* address = reinterpret_cast<std::byte*>(&recv_slot.packs[index]);
  BytePack peer_pack = load_polled(address);
  if constexpr (kSentinel) {
    while ((peer_pack.x == ~0U || peer_pack.y == ~0U || peer_pack.z == ~0U || peer_pack.w == ~0U) &&
           ++poll_count < kMaxPolls) {
      peer_pack = load_polled(address);
    }
    store_polled(address, {~0U, ~0U, ~0U, ~0U});
  }
  for (int pair = 0; pair < 4; ++pair)
    reinterpret_cast<__nv_bfloat162*>(&local_pack)[pair] +=
        reinterpret_cast<__nv_bfloat162*>(&peer_pack)[pair];
  out[index] = local_pack;
}

// As memory-bound as the matrix-vector products between a decode step's all-reduces.
__global__ void read_weights(const BytePack* weights, size_t pack_count, uint32_t* sink) {
  uint32_t bits = 0;
#pragma unroll 8
  for (size_t index = blockIdx.x * blockDim.x + threadIdx.x; index < pack_count;
       index += gridDim.x * blockDim.x) {
    const BytePack pack = weights[index];
    bits |= pack.x ^ pack.y ^ pack.z ^ pack.w;
  }
  if (bits == 1) *sink = bits;
}

__global__ void spin_delay(uint64_t duration_ns) {
  for (const uint64_t end = get_time_ns() + duration_ns; get_time_ns() < end;) {
  }
}

template <bool kSentinel>
int launch_all_reduce(const BytePack* x, BytePack* out, size_t bytes, Slot* send_slots,
                      Slot* recv_slots, uint32_t* sequences, cudaStream_t stream) {
  all_reduce<kSentinel><<<count_blocks(bytes), kBlockThreads, 0, stream>>>(
      x, out, bytes / sizeof(BytePack), send_slots, recv_slots, sequences);
  return cudaGetLastError();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int get_buffer_size() { return kSlotCount * sizeof(Slot); }

// Loads every kernel now: lazy loading at first launch would block on a spinning kernel.
int load_kernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, all_reduce<false>) |
         cudaFuncGetAttributes(&attributes, all_reduce<true>) |
         cudaFuncGetAttributes(&attributes, read_weights) |
         cudaFuncGetAttributes(&attributes, spin_delay);
}

int launch_flag_all_reduce(const BytePack* x, BytePack* out, size_t bytes, void* send_buffer,
                           void* recv_buffer, uint32_t* sequences, cudaStream_t stream) {
  return launch_all_reduce<false>(x, out, bytes, static_cast<Slot*>(send_buffer),
                                  static_cast<Slot*>(recv_buffer), sequences, stream);
}

int launch_sentinel_all_reduce(const BytePack* x, BytePack* out, size_t bytes, void* send_buffer,
                               void* recv_buffer, uint32_t* sequences, cudaStream_t stream) {
  return launch_all_reduce<true>(x, out, bytes, static_cast<Slot*>(send_buffer),
                                 static_cast<Slot*>(recv_buffer), sequences, stream);
}

int launch_weight_read(const BytePack* weights, size_t bytes, uint32_t* sink, size_t block_count,
                       cudaStream_t stream) {
  read_weights<<<static_cast<unsigned>(block_count), 512, 0, stream>>>(
      weights, bytes / sizeof(BytePack), sink);
  return cudaGetLastError();
}

int launch_copy(void* target, const void* source, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
}

int launch_delay(uint64_t duration_ns, cudaStream_t stream) {
  spin_delay<<<1, 1, 0, stream>>>(duration_ns);
  return cudaGetLastError();
}

// Copies each message of the flag kernel once all its blocks have staged it, until `*stop` is set.
void run_nic_model(void* send_buffer, void* recv_buffer, size_t bytes, const volatile int* stop) {
  for (uint64_t sequence = 1;; ++sequence) {
    Slot& source = static_cast<Slot*>(send_buffer)[sequence % kSlotCount];
    Slot& target = static_cast<Slot*>(recv_buffer)[sequence % kSlotCount];
    for (unsigned block = 0; block < count_blocks(bytes); ++block) {
      while (std::atomic_ref(source.flags[block].sequence).load() != sequence) {
        if (*stop != 0) return;
      }
    }
    std::memcpy(target.packs, source.packs, bytes);
    for (unsigned block = 0; block < count_blocks(bytes); ++block)
      std::atomic_ref(target.flags[block].sequence).store(sequence, std::memory_order_release);
  }
}
}
#pragma GCC visibility pop
