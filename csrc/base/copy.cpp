#include "base/copy.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace allrail {

#ifdef __x86_64__
namespace {

template <CopyMode kMode>
[[gnu::target("avx2,prfchw")]] void copy_cache_lines(std::byte* dst, const std::byte* src,
                                                     size_t size) {
  constexpr size_t kCacheLine = 64;
  constexpr size_t kPrefetchDistance = 1024;
  size_t offset = -reinterpret_cast<uintptr_t>(dst) % kCacheLine;
  std::memcpy(dst, src, kCacheLine);
  for (; offset + kCacheLine <= size; offset += kCacheLine) {
    if (kMode == CopyMode::kPrefetchForWrite && offset + kPrefetchDistance < size)
      __builtin_prefetch(src + offset + kPrefetchDistance, 1);
    const auto* source = reinterpret_cast<const __m256i*>(src + offset);
    auto* target = reinterpret_cast<__m256i*>(dst + offset);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    if constexpr (kMode == CopyMode::kNonTemporal) {
      _mm256_stream_si256(target, low);
      _mm256_stream_si256(target + 1, high);
    } else {
      _mm256_store_si256(target, low);
      _mm256_store_si256(target + 1, high);
    }
  }
  if constexpr (kMode == CopyMode::kNonTemporal) _mm_sfence();
  std::memcpy(dst + offset, src + offset, size - offset);
}

// `rep movsb` overwrites whole cache lines without fetching them from the core that last read them.
// But on Zen 3 it is 15 times slower, also inside memcpy, if the page offset of `dst` is 1 to 31
// bytes above that of `src`. That is the usual offset between a NumPy array and a slot.
bool should_use_rep_movsb([[maybe_unused]] size_t size) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return false;  // Sanitizers do not instrument inline assembly.
#else
  return size >= 2048 && !__builtin_cpu_is("amdfam17h") && !__builtin_cpu_is("amdfam19h");
#endif
}

}  // namespace
#endif

// Arm uses plain memcpy: its cores detect streaming stores and stop fetching the destination lines.
void copy_large(std::byte* dst, const std::byte* src, size_t size,
                [[maybe_unused]] CopyMode mode) noexcept {
#ifdef __x86_64__
  if (mode != CopyMode::kNonTemporal && should_use_rep_movsb(size)) {
    asm volatile("rep movsb" : "+D"(dst), "+S"(src), "+c"(size) : : "memory");
    return;
  }
  if (__builtin_cpu_supports("avx2")) {
    // Fetching cache lines from a distant core only to overwrite them is slower than non-temporal
    // stores to memory.
    if (mode == CopyMode::kNonTemporal || (mode == CopyMode::kCrossCore && size >= size_t{8} << 10))
      return copy_cache_lines<CopyMode::kNonTemporal>(dst, src, size);
    if (mode == CopyMode::kPrefetchForWrite)
      return copy_cache_lines<CopyMode::kPrefetchForWrite>(dst, src, size);
    return copy_cache_lines<CopyMode::kPlain>(dst, src, size);
  }
#endif
  std::memcpy(dst, src, size);
}

}  // namespace allrail
