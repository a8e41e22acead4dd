// Counts each thread's allocations.
#include <cstdlib>
#include <new>

#include "support.h"

thread_local size_t allrail::allocation_count = 0;

// NOLINTBEGIN(misc-new-delete-overloads, readability-inconsistent-declaration-parameter-name)
[[gnu::noinline]] void* operator new(size_t size) {
  ++allrail::allocation_count;
  return std::malloc(size);
}
[[gnu::noinline]] void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return operator new(size);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*size*/) noexcept {
  std::free(memory);
}
// NOLINTEND(misc-new-delete-overloads, readability-inconsistent-declaration-parameter-name)
