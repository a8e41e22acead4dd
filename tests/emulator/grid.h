// Runs a kernel's grid on host threads.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

namespace emulator {

// Settings and counters that tests access through the exported symbol `emulator_state`.
struct EmulatorState {
  int64_t threads_per_block = 2;  // Overrides the launch's block size.
  int64_t multiprocessor_count = 8;
  int64_t device_count = 1;
  int64_t stale_layout = 0;       // If nonzero, kernels get a layout with half the max_chunk_size.
  int64_t allocation_count = 0;   // Live allocations, registrations, streams and events.
  int64_t kernel_count = 0;       // Completed kernels.
  int64_t wait_count = 0;         // Host calls that synchronized a stream or queried an event.
  int64_t device_sync_count = 0;  // Calls that would synchronize the whole device.
  int64_t context_mask = 0;       // One bit per device that has a context.
  int64_t fence_count = 0;        // System-scope fences. A polled all-reduce executes none.
  int64_t supports_dma_buf = 0;
  int64_t dma_buf_count = 0;  // Exports so far.
};
EmulatorState& get_state();
void add_to_counter(int64_t& counter, int64_t amount = 1);

struct ThreadIndex {
  unsigned thread, thread_count, tile, tile_count, block_row, block_row_count;
};
extern thread_local ThreadIndex thread_index;

bool sync_threads_and(bool predicate);
float block_reduce_sum(float value);
void back_off();
void run_grid(dim3 grid, unsigned launched_thread_count, const std::function<void()>& kernel);

cudaError_t allocate(void** memory, size_t size);
cudaError_t deallocate(void* memory, bool owned);

// These two are the driver's. A dma-buf is a memfd that replaces the allocation's pages.
int get_device_attribute(int* value, int attribute, int device);
int export_dma_buf(int* fd, void* address, size_t size, int handle_type, uint64_t flags);

// During a capture in global mode, CUDA prohibits calls that could synchronize.
bool is_unsafe_call_prohibited();

}  // namespace emulator
