#pragma once

#include <atomic>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "gpu/proxy.h"

namespace allrail::gpu {

// The thread that polls the proxies of all of a process's groups. An idle group costs a busy one
// only a few loads for each iteration. Thread-safe.
class ProxyThread {
 public:
  ProxyThread() : thread_(&ProxyThread::run, this) {}
  ProxyThread(const ProxyThread&) = delete;
  ProxyThread& operator=(const ProxyThread&) = delete;
  ~ProxyThread();

  // The caller of these two must not hold a progress lock. Once `remove_proxy` returns, the thread
  // no longer uses `proxy`.
  void add_proxy(Proxy& proxy);
  void remove_proxy(const Proxy& proxy);
  // Restricts the thread to `cpus`. Has no effect if none of them is available.
  void set_affinity(std::span<const int> cpus);

 private:
  struct Entry {
    Proxy* proxy;
    Time next_poll_time{};
    std::vector<pollfd> wake_events{};
  };

  std::unique_lock<std::mutex> lock_entries();
  void run();

  std::mutex mutex_;  // Guards `entries_`. The thread holds it unless it yields or sleeps.
  std::vector<Entry> entries_;
  std::atomic<int> lock_waiter_count_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace allrail::gpu
