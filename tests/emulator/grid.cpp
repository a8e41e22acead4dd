#include "grid.h"

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

extern "C" {
emulator::EmulatorState emulator_state;
}

namespace emulator {
namespace {

struct BlockState {
  std::mutex mutex;
  std::condition_variable released;
  unsigned waiting_count = 0;
  uint64_t generation = 0;
  bool all_true = true;
  bool result = true;
  std::vector<float> values;  // Per thread, zero-padded to a power of two.
};

// Models occupancy: a block starts only when a multiprocessor has capacity, and holds it until
// exit.
class BlockScheduler {
 public:
  void reserve_block(unsigned thread_count) {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [&] {
      return used_units_ + get_cost(thread_count) <=
             get_state().multiprocessor_count * kUnitsPerMultiprocessor;
    });
    used_units_ += get_cost(thread_count);
  }

  void release_block(unsigned thread_count) {
    const std::scoped_lock lock(mutex_);
    used_units_ -= get_cost(thread_count);
    freed_.notify_all();
  }

 private:
  static constexpr int64_t kUnitsPerMultiprocessor =
      1 << 20;  // One multiprocessor holds 1,024 threads.
  static int64_t get_cost(unsigned thread_count) {
    return kUnitsPerMultiprocessor / (1024 / thread_count);
  }

  std::mutex mutex_;
  std::condition_variable freed_;
  int64_t used_units_ = 0;
};

auto& block_scheduler = *new BlockScheduler;  // Detached threads may outlive static objects.

thread_local BlockState* current_block = nullptr;
thread_local unsigned poll_count = 0;

}  // namespace

thread_local ThreadIndex thread_index;

EmulatorState& get_state() { return emulator_state; }
void add_to_counter(int64_t& counter, int64_t amount) {
  __atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED);
}

bool sync_threads_and(bool predicate) {
  poll_count = 0;
  std::unique_lock lock(current_block->mutex);
  current_block->all_true &= predicate;
  if (++current_block->waiting_count == thread_index.thread_count) {
    current_block->waiting_count = 0;
    ++current_block->generation;
    current_block->result = std::exchange(current_block->all_true, true);
    current_block->released.notify_all();
  } else {
    current_block->released.wait(lock, [generation = current_block->generation] {
      return current_block->generation != generation;
    });
  }
  return current_block->result;
}

float block_reduce_sum(float value) {
  current_block->values[thread_index.thread] = value;
  sync_threads_and(true);
  std::vector<float> sums = current_block->values;
  sync_threads_and(true);
  for (size_t size = sums.size() / 2; size != 0; size /= 2) {
    for (size_t index = 0; index < size; ++index)
      sums[index] = sums[2 * index] + sums[2 * index + 1];
  }
  return sums[0];
}

// Yields and then sleeps, because there are far more threads than cores.
void back_off() {
  if (++poll_count < 4) return std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::microseconds(std::min(poll_count * 20, 1000U)));
}

// Starts blocks in reverse order, to expose kernels that depend on the scheduling order.
void run_grid(dim3 grid, unsigned launched_thread_count, const std::function<void()>& kernel) {
  const auto thread_count = static_cast<unsigned>(get_state().threads_per_block);
  const auto run_block = [&](unsigned index) {
    BlockState block_state;
    block_state.values.resize(std::bit_ceil(thread_count));
    const auto run_thread = [&](unsigned thread) {
      current_block = &block_state;
      thread_index = {thread, thread_count, index % grid.x, grid.x, index / grid.x, grid.y};
      kernel();
    };
    std::vector<std::jthread> other_threads;
    for (unsigned thread = thread_count - 1; thread > 0; --thread)
      other_threads.emplace_back(run_thread, thread);
    run_thread(0);
    other_threads.clear();
    block_scheduler.release_block(launched_thread_count);
  };
  std::vector<std::jthread> block_threads;
  for (unsigned index = grid.x * grid.y; index-- > 0;) {
    block_scheduler.reserve_block(launched_thread_count);
    block_threads.emplace_back(run_block, index);
  }
  block_threads.clear();
  add_to_counter(get_state().kernel_count);
}

}  // namespace emulator
