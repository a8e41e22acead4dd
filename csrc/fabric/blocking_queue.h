#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

namespace allrail {

// Passes items to a Python thread, since native threads never call Python. When it is full, the
// oldest item is dropped. Thread-safe.
template <class Item>
class BlockingQueue {
 public:
  void push(Item item) {
    constexpr size_t kMaxItems = 1024;
    const std::scoped_lock lock(mutex_);
    if (items_.size() == kMaxItems) items_.pop_front();
    items_.push_back(std::move(item));
    changed_.notify_all();
  }

  // Blocks until an item is available. Returns false once the queue is stopped and empty.
  bool wait_for_item() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopped_ || !items_.empty(); });
    return !items_.empty();
  }

  std::optional<Item> try_pop() {
    const std::scoped_lock lock(mutex_);
    if (items_.empty()) return std::nullopt;
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  // For a queue with one consumer. After `stop`, returns the remaining items and then nullopt.
  std::optional<Item> pop() { return wait_for_item() ? try_pop() : std::nullopt; }

  void stop() {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> items_;
  bool stopped_ = false;
};

}  // namespace allrail
