// A flag is an aligned 64-bit word with a single writer. It has release/acquire semantics: a reader
// that loads its value also sees the bytes written before it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace allrail {

inline const std::byte* as_flag(const uint64_t& word) {
  return reinterpret_cast<const std::byte*>(&word);
}
inline std::byte* as_flag(uint64_t& word) { return reinterpret_cast<std::byte*>(&word); }

inline void store_flag(std::byte* flag, uint64_t value) {
  __atomic_store_n(reinterpret_cast<uint64_t*>(flag), value, __ATOMIC_RELEASE);
}

inline uint64_t load_flag(const std::byte* flag) {
  return __atomic_load_n(reinterpret_cast<const uint64_t*>(flag), __ATOMIC_ACQUIRE);
}

inline bool flag_equals(const std::byte* flag, uint64_t value) {
  const bool is_equal = load_flag(flag) == value;
#ifdef __aarch64__
  // The writer may be a NIC or a GPU, which are outside the inner-shareable domain.
  if (is_equal) asm volatile("dmb oshld" ::: "memory");
#endif
  return is_equal;
}

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");  // `yield` does nothing on cores without SMT.
#endif
}

// A statistic with one writer at a time, readable from any thread.
class Counter {
 public:
  uint64_t get() const { return value_.load(std::memory_order_relaxed); }
  void set(uint64_t value) { value_.store(value, std::memory_order_relaxed); }
  void add(uint64_t amount) { set(get() + amount); }

 private:
  std::atomic<uint64_t> value_ = 0;
};

}  // namespace allrail
