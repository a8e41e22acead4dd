#pragma once

#include <atomic>
#include <utility>

#include "bindings/python.h"

namespace allrail {

// Keeps the current allocation of a torch storage alive.
//
// A reference to the storage is not enough: `resize_` and `share_memory_` free the allocation and
// give the same storage another one. So the pin replaces the allocation's deleter with one that
// counts references, and the last pin restores the original. Construction and destruction need the
// GIL.
class StoragePin {
 public:
  // `storage_impl` is `storage._cdata`, and `data` is `storage.data_ptr()`.
  StoragePin(py::object storage, uintptr_t storage_impl, uintptr_t data)
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      : storage_(std::move(storage)), prefix_(reinterpret_cast<StoragePrefix*>(storage_impl)) {
    if (reinterpret_cast<uintptr_t>(prefix_->data) != data)
      throw_argument_error("this version of torch has an unknown storage layout. Upgrade allrail");
    if (prefix_->owner.get_deleter() != release_allocation) {
      auto* allocation = new Allocation{std::move(prefix_->owner)};
      prefix_->owner = Owner(allocation, release_allocation);
    }
    allocation_ = static_cast<Allocation*>(prefix_->owner.get());
    ++allocation_->reference_count;
  }
  StoragePin(const StoragePin&) = delete;
  StoragePin& operator=(const StoragePin&) = delete;

  ~StoragePin() {
    if (prefix_->owner.get() == allocation_ && allocation_->reference_count == 2) {
      // The storage's reference is released when `counted_owner` goes out of scope.
      const Owner counted_owner = std::exchange(prefix_->owner, std::move(allocation_->owner));
    }
    release_allocation(allocation_);
  }

 private:
  using Owner = std::unique_ptr<void, void (*)(void*)>;

  // The leading members of c10::StorageImpl, mirrored because allrail does not link libtorch.
  struct StoragePrefix {
    void* vtable;
    uint64_t reference_counts;
    void* data;
    Owner owner;
  };

  struct Allocation {
    Owner owner;
    std::atomic<size_t> reference_count = 1;  // One for the storage, and one for each pin.
  };

  // torch may call this on any thread, without the GIL.
  static void release_allocation(void* context) {
    auto* allocation = static_cast<Allocation*>(context);
    if (--allocation->reference_count == 0) delete allocation;
  }

  py::object storage_;
  StoragePrefix* prefix_;
  Allocation* allocation_;
};

}  // namespace allrail
