#pragma once

#include <array>
#include <cstddef>

#include "base/assert.h"

namespace allrail {

// A first-in, first-out queue that never allocates. Not thread-safe.
template <class T, size_t kCapacity>
class Queue {
 public:
  size_t size() const { return tail_ - head_; }
  bool empty() const { return head_ == tail_; }
  bool full() const { return size() == kCapacity; }

  T& operator[](size_t index) { return items_[(head_ + index) % kCapacity]; }
  T& front() { return (*this)[0]; }
  void push(const T& item) {
    ALLRAIL_ASSERT(!full());
    items_[tail_++ % kCapacity] = item;
  }
  void pop() {
    ALLRAIL_ASSERT(!empty());
    ++head_;
  }

 private:
  size_t head_ = 0;
  size_t tail_ = 0;
  std::array<T, kCapacity> items_{};
};

}  // namespace allrail
