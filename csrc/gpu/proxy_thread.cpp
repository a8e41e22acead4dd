#include "gpu/proxy_thread.h"

#include <sched.h>

#include "base/thread.h"

namespace allrail::gpu {

ProxyThread::~ProxyThread() {
  stopping_ = true;
  thread_.join();
}

std::unique_lock<std::mutex> ProxyThread::lock_entries() {
  ++lock_waiter_count_;
  std::unique_lock lock(mutex_);
  --lock_waiter_count_;
  return lock;
}

void ProxyThread::add_proxy(Proxy& proxy) {
  const auto lock = lock_entries();
  entries_.push_back({&proxy});
}

void ProxyThread::remove_proxy(const Proxy& proxy) {
  const auto lock = lock_entries();
  std::erase_if(entries_, [&](const Entry& entry) { return entry.proxy == &proxy; });
}

void ProxyThread::set_affinity(std::span<const int> cpus) {
  cpu_set_t mask{};
  for (const int cpu : cpus) CPU_SET(static_cast<size_t>(cpu), &mask);
  ::pthread_setaffinity_np(thread_.native_handle(), sizeof mask, &mask);
}

void ProxyThread::run() {
  init_background_thread("allrail-proxy");
  std::vector<pollfd> events;
  std::unique_lock lock(mutex_);
  for (bool has_slept = false; !stopping_.load(std::memory_order_relaxed);) {
    const Time now = Clock::now();
    Time wake_time = now + Proxy::kBackoffPolicy.max_sleep;
    bool should_yield = false;
    for (auto& [proxy, next_poll_time, wake_events] : entries_) {
      if (has_slept || now >= next_poll_time || proxy->has_kernel_work()) {
        const Backoff backoff = proxy->poll(now, wake_events);
        should_yield |= backoff.should_yield;
        next_poll_time = now + backoff.sleep_time;
      }
      wake_time = std::min(wake_time, next_poll_time);
    }
    if (lock_waiter_count_.load(std::memory_order_relaxed) != 0)
      wake_time = now + kLockHandoffDelay;
    has_slept = wake_time > now;
    if (!has_slept && !should_yield) continue;
    events.clear();
    for (const Entry& entry : entries_)
      events.insert(events.end(), entry.wake_events.begin(), entry.wake_events.end());
    lock.unlock();
    has_slept ? wait_for_events(events, wake_time - now) : static_cast<void>(::sched_yield());
    lock.lock();
  }
}

}  // namespace allrail::gpu
