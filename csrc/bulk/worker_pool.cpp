#include "bulk/worker_pool.h"

#include <system_error>
#include <utility>

#include "base/clock.h"
#include "base/thread.h"

namespace allrail::bulk {
namespace {

constexpr size_t kMinItemsPerWorker = 2;
// About the time between batches at 200 Gb/s. Waking a sleeping helper takes as long as a chunk.
constexpr Duration kHelperYieldDuration = 100us;

std::atomic<size_t> process_helper_count = 0;

}  // namespace

WorkerPool::~WorkerPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    ++batch_count_;
  }
  changed_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
  process_helper_count -= helpers_.size();
}

void WorkerPool::run(size_t item_count, const Task& task) {
  item_count_ = item_count;
  next_item_ = 0;
  start_helpers(item_count);
  if (helpers_.empty() || item_count == 1) return task(0);
  {
    const std::scoped_lock lock(mutex_);
    task_ = &task;
    ++batch_count_;
  }
  changed_.notify_all();
  run_task(task, 0);
  {
    const std::scoped_lock lock(mutex_);
    task_ = nullptr;
  }
  while (active_helper_count_ != 0) std::this_thread::yield();
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

std::optional<size_t> WorkerPool::take_item() {
  const size_t item = next_item_++;
  return item < item_count_ ? std::optional(item) : std::nullopt;
}

void WorkerPool::start_helpers(size_t item_count) {
  while (helpers_.size() + 1 < std::min(kMaxWorkerCount, item_count / kMinItemsPerWorker)) {
    size_t helper_count = process_helper_count;
    if (helper_count >= free_core_count_ ||
        !process_helper_count.compare_exchange_strong(helper_count, helper_count + 1))
      return;
    try {
      helpers_.emplace_back(&WorkerPool::run_helper, this, helpers_.size() + 1);
    } catch (const std::system_error&) {  // The process is at its thread limit.
      --process_helper_count;
      return;
    }
  }
}

void WorkerPool::run_helper(size_t worker_index) {
  init_background_thread("allrail-worker");
  for (uint64_t seen_count = 0;;) {
    const auto has_batch = [&] { return batch_count_ != seen_count; };
    for (const Time deadline = Clock::now() + kHelperYieldDuration;
         !has_batch() && Clock::now() < deadline;)
      std::this_thread::yield();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, has_batch);
    if (stopping_) return;
    seen_count = batch_count_;
    const Task* task = task_;
    if (task == nullptr) continue;
    ++active_helper_count_;
    lock.unlock();
    run_task(*task, worker_index);
    --active_helper_count_;
  }
}

void WorkerPool::run_task(const Task& task, size_t worker_index) {
  try {
    task(worker_index);
  } catch (...) {
    next_item_ = item_count_;
    const std::scoped_lock lock(mutex_);
    if (!error_) error_ = std::current_exception();
  }
}

}  // namespace allrail::bulk
