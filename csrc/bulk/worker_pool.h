#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace allrail::bulk {

// Spreads the chunks of a batch over the calling thread and a few helper threads. A helper starts
// only once a batch is large, which means that the caller has fallen behind. One thread calls
// `run`.
class WorkerPool {
 public:
  static constexpr size_t kMaxWorkerCount = 4;  // Including the caller, which is worker 0.
  // Calls `take_item` until it returns nullopt.
  using Task = std::function<void(size_t worker_index)>;

  // `free_core_count` limits the helpers of all pools in the process together.
  explicit WorkerPool(size_t free_core_count) : free_core_count_(free_core_count) {}
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  size_t get_max_worker_count() const { return std::min(kMaxWorkerCount, free_core_count_ + 1); }

  // Returns when every worker has left `task`, and rethrows the first exception.
  void run(size_t item_count, const Task& task);
  std::optional<size_t> take_item();

 private:
  void start_helpers(size_t item_count);
  void run_helper(size_t worker_index);
  void run_task(const Task& task, size_t worker_index);

  const size_t free_core_count_;
  std::vector<std::thread> helpers_;
  size_t item_count_ = 0;
  std::atomic<size_t> next_item_ = 0;
  std::atomic<size_t> active_helper_count_ = 0;
  std::atomic<uint64_t> batch_count_ = 0;  // Written with `mutex_` held.

  std::mutex mutex_;
  std::condition_variable changed_;
  const Task* task_ = nullptr;  // Null once the caller has left it, so late helpers skip the batch.
  std::exception_ptr error_;
  bool stopping_ = false;
};

}  // namespace allrail::bulk
